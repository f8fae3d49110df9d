#pragma once

#include <span>

#include "compiler/backend/llvm/backend.hpp"

namespace jit {

// Every file of templates/, embedded at build time.
std::span<const SourceFile> template_files();

}  // namespace jit
