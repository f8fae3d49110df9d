#include "tools/kernjit/run/run.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "compiler/spec/parsed.hpp"
#include "compiler/spec/words.hpp"
#include "tools/kernjit/cli/commands.hpp"
#include "tools/kernjit/cli/shared.hpp"

namespace jit::tools {
namespace {

// From each operand that a --bind names to its tensor in the file.
std::map<std::string, std::string> parse_binds(const std::vector<std::string>& binds, const Spec& spec) {
  Words operands;
  for (const Operand& operand : spec.parsed().operands) operands.push_back(operand.name);
  std::map<std::string, std::string> names;
  for (const std::string& bind : binds) {
    const size_t equals = bind.find('=');
    if (equals == std::string::npos)
      throw InputError(fmt::format("--bind {}: expected OPERAND=TENSOR", bind));
    const std::string operand = bind.substr(0, equals);
    if (std::ranges::count(operands, operand) == 0) {
      throw InputError(
          fmt::format("--bind {}: the spec has no such operand; {}", bind, suggest(operand, operands)));
    }
    if (!names.emplace(operand, bind.substr(equals + 1)).second) {
      throw InputError(fmt::format("--bind {}: {} is bound twice", bind, operand));
    }
  }
  return names;
}

}  // namespace

int RunCommand::operator()(Options options) const {
  const Spec parsed = Spec::read(spec);
  const auto bound = parse_binds(binds, parsed);
  for (const auto& source : {in, spec}) {
    if (std::error_code absent; std::filesystem::equivalent(source, out, absent)) {
      throw InputError(fmt::format("--out {} would replace an input file", out.string()));
    }
  }

  const SafetensorsFile file(in);
  const std::vector<std::string> stored = file.names();
  HostTensors inputs;
  for (const Operand& operand : parsed.parsed().operands) {
    const bool is_bound = bound.contains(operand.name);
    if (is_bound || operand.access != Access::write || std::ranges::binary_search(stored, operand.name)) {
      inputs.emplace(operand.name, file.read(is_bound ? bound.at(operand.name) : operand.name));
    }
  }

  options.target = choose_target(target, "cpu");
  Runtime runtime(options);
  write_safetensors(out, run_spec(runtime, parsed, inputs));
  return 0;
}

}  // namespace jit::tools
