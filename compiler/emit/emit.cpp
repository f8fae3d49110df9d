#include "compiler/emit/emit.hpp"

#include <algorithm>
#include <filesystem>
#include <set>
#include <stdexcept>

#include <fmt/format.h>

#include "compiler/emit/members.hpp"
#include "compiler/plan/plan_limits.hpp"
#include "compiler/spec/hash.hpp"

namespace jit {
namespace {

void collect_headers(std::string_view text, std::span<const SourceFile> templates,
                     std::vector<SourceFile>& headers) {
  constexpr std::string_view kInclude = "#include \"";
  for (size_t at = 0; (at = text.find(kInclude, at)) != std::string_view::npos;) {
    at += kInclude.size();
    const std::string_view path = text.substr(at, text.find('"', at) - at);
    if (std::ranges::count(headers, path, &SourceFile::path) != 0) continue;
    const auto file = std::ranges::find(templates, path, &SourceFile::path);
    if (file == templates.end()) throw std::logic_error(fmt::format("no template is named {}", path));
    headers.push_back(*file);
    collect_headers(file->text, templates, headers);
  }
}

void check_limits(const Launch& launch) {
  if (launch.maps.size() > kMaxTensorMaps) {
    throw std::logic_error(fmt::format("{} has {} tensor maps, and a launch holds {}: raise kMaxTensorMaps",
                                       launch.file, launch.maps.size(), kMaxTensorMaps));
  }
  for (const TensorMap& map : launch.maps) {
    if (map.view.rank() < 1 || map.view.rank() > kMaxMapRank || std::ssize(map.box) != map.view.rank()) {
      throw std::logic_error(
          fmt::format("{} has rank {} and a box of rank {}: TMA needs one rank, from 1 to {}", map.name,
                      map.view.rank(), map.box.size(), kMaxMapRank));
    }
  }
}

std::string arguments_struct(const Spec::Parsed& spec, Target target, const Launch& launch, size_t number) {
  const size_t pointers = spec.operands.size() + spec.op->workspace(target).temporaries.size();
  std::string text = fmt::format("\nstruct Launch{} {{\n", number);
  for (const TensorMap& map : launch.maps) text += fmt::format("  TensorMap {};\n", map.name);
  if (launch.has_counter)
    text += fmt::format("  void* counters;\n  static constexpr int kCounterPairs = {};\n", kCounterPairs);
  text += fmt::format("  void* data[{}];\n  void* workspace;\n  i64 overlap;\n", pointers);
  if (!spec.dims.empty()) text += fmt::format("  i64 dim[{}];\n", spec.dims.size());
  text += fmt::format("\n  static constexpr int kThreads = {};\n", launch.threads);
  return text + declarations(launch.members, !spec.dims.empty()) + "};\n\n";
}

std::string entry_point(const Launch& launch, size_t number, std::string_view function,
                        std::string_view symbol, Target target) {
  if (target == Target::cpu) {
    return fmt::format(
        "extern \"C\" void {}(const Launch{}* k, i64 begin, i64 end) {{\n"
        "  for (i64 item = begin; item < end; ++item) {}(*k, item);\n}}\n",
        symbol, number, function);
  }
  const std::string resident = launch.blocks_per_sm == 0 ? "" : fmt::format(", {}", launch.blocks_per_sm);
  return fmt::format(
      "extern \"C\" __global__ void __launch_bounds__({}{})\n"
      "{}(const __grid_constant__ Launch{} k) {{\n  {}(k);\n}}\n",
      launch.threads, resident, symbol, number, function);
}

}  // namespace

// No contraction, so that every target gives the same bits. Templates ask for an FMA where they want one.
std::vector<std::string> flags_for(Target target) {
  if (target == Target::cpu) return {"-ffp-contract=off"};
  return {fmt::format("--gpu-architecture={}", name_of(target)),
          "--std=c++20",
          "--fmad=false",
          "--minimal",
          "--device-as-default-execution-space",
          "--ptxas-options=-v"};
}

Source emit(const Spec& spec, const Plan& plan, Target target, std::span<const SourceFile> templates) {
  Source source{.target = target, .flags = flags_for(target)};
  source.text = fmt::format("// {} for {}: {}\n", spec.parsed().op_name, name_of(target), plan.name);
  std::set<std::string> files;
  for (const Launch& launch : plan.launches) {
    check_limits(launch);
    if (files.insert(launch.file).second) source.text += fmt::format("#include \"{}\"\n", launch.file);
  }
  for (const Launch& launch : plan.launches) {
    const size_t number = source.symbols.size();
    const std::string function = std::filesystem::path(launch.file).stem();
    std::string label = launch.label.empty() ? "" : launch.label + ' ';
    std::erase(label, '=');
    std::ranges::replace(label, ' ', '_');
    source.symbols.push_back(fmt::format("kernjit_{}_{}{}", function, label, number));
    source.text += arguments_struct(spec.parsed(), target, launch, number);
    source.text += entry_point(launch, number, function, source.symbols.back(), target);
  }
  collect_headers(source.text, templates, source.headers);
  return source;
}

std::string cache_key(const Spec& spec, const Source& source, std::string_view host) {
  std::vector<std::string_view> fields = {spec.hash(), host, source.text};
  fields.insert(fields.end(), source.flags.begin(), source.flags.end());
  for (const SourceFile& header : source.headers) fields.insert(fields.end(), {header.path, header.text});
  return fmt::format("{}.{}", hash_of(fields), name_of(source.target));
}

}  // namespace jit
