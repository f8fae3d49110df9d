#pragma once

#include <span>
#include <string>
#include <vector>

#include "compiler/emit/templates.hpp"
#include "compiler/plan/op.hpp"
#include "compiler/plan/target.hpp"
#include "compiler/spec/parsed.hpp"

namespace jit {

// All that a compiler is given.
struct Source {
  Target target{};
  std::string text;
  std::vector<SourceFile> headers;  // Only those that `text` reaches.
  std::vector<std::string> flags;
  std::vector<std::string> symbols;  // One for each launch.
};

std::vector<std::string> flags_for(Target target);

// Each symbol takes one struct: the launch's tensor maps, a pointer per operand and temporary, the workspace,
// an i64 for LaunchOptions::overlap, and one per named dimension. On the cpu target it comes by address, with
// a range of work items.
Source emit(const Spec& spec, const Plan& plan, Target target,
            std::span<const SourceFile> templates = template_files());

// Covers everything that shapes the binary but the compiler's version. `host` describes the processor on
// the cpu target.
std::string cache_key(const Spec& spec, const Source& source, std::string_view host = "");

}  // namespace jit
