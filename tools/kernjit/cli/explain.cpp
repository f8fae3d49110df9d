#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "compiler/backend/backends.hpp"
#include "compiler/backend/resources.hpp"
#include "compiler/plan/planner.hpp"
#include "runtime/launch/parallel.hpp"
#include "runtime/loading/loader.hpp"
#include "tools/kernjit/cli/commands.hpp"
#include "tools/kernjit/cli/shared.hpp"

namespace jit::tools {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kRunnersUp = 3;

Json describe(const Shape& shape, std::span<const Dim> dims) {
  Json list = Json::array();
  for (const Extent& extent : shape) {
    const auto value = extent.constant();
    list.push_back(value ? Json(*value) : Json(extent.text(dims)));
  }
  return list;
}

Json describe(const Operand& operand, std::span<const Dim> dims) {
  constexpr const char* kAccess[] = {"read", "write", "update"};
  return {{"name", operand.name},
          {"access", kAccess[static_cast<int>(operand.access)]},
          {"dtype", name_of(operand.dtype)},
          {"shape", describe(operand.shape, dims)},
          {"strides", describe(operand.strides, dims)},
          {"align", operand.align}};
}

// Registers are known only by compiling. All else is shown also where that cannot be done.
Json describe(const Variant& variant) {
  const Source& source = variant.source;
  Json result = {
      {"plan", variant.plan.name}, {"key", variant.key}, {"slow_because", variant.plan.slow_because}};
  std::string log;
  try {
    if (source.target != Target::cpu) log = Nvrtc::get().compile(source).log;
  } catch (const Error& error) {
    result["not_compiled"] = error.what();
  }
  for (size_t i = 0; i < source.symbols.size(); ++i) {
    const Launch& launch = variant.plan.launches[i];
    const Resources used = resources_of(log, source.symbols[i]);
    Json& entry = result["launches"][i] = {{"template", launch.file},
                                           {"work", launch.work.text(variant.spec.parsed().dims)}};
    if (log.empty()) continue;
    entry.update({{"threads", launch.threads},
                  {"cluster", launch.cluster},
                  {"registers", used.registers},
                  {"shared_bytes", used.static_shared_bytes + launch.shared_bytes},
                  {"stack_bytes", used.stack_bytes}});
  }
  return result;
}

Json describe(const Spec& spec, Target target, RowRange rows) {
  Json result = {{"first_row", rows.min},
                 {"last_row", rows.max > kMaxElements ? Json() : Json(rows.max)},
                 {"candidates", Json::array()}};
  for (const Candidate& candidate : ranked_candidates(spec, target, rows))
    result["candidates"].push_back({{"plan", candidate.name}, {"cost", candidate.cost}});
  return result;
}

std::string plain(const Json& value) {
  if (!value.is_array()) return value.is_string() ? value.get<std::string>() : value.dump();
  std::vector<std::string> items;
  for (const Json& item : value) items.push_back(plain(item));
  return fmt::format("[{}]", fmt::join(items, ", "));
}

void print_variant(const Json& variant, bool in_full) {
  const Json& last = variant["last_row"];
  fmt::print("{}rows {} {}: {}\n", in_full ? "\n" : "", plain(variant["first_row"]),
             last.is_null() ? "and up" : "to " + plain(last), plain(variant["plan"]));
  if (!in_full) return;
  for (const Json& launch : variant["launches"]) {
    std::vector<std::string> fields;
    for (const auto& field : launch.items()) fields.push_back(field.key() + ' ' + plain(field.value()));
    fmt::print("  {}\n", fmt::join(fields, ", "));
  }
  const Json& candidates = variant["candidates"];
  for (size_t i = 0; candidates.size() > 1 && i < std::min(candidates.size(), 1 + kRunnersUp); ++i) {
    fmt::print("  candidate {} of {}, cost {:.3g}: {}\n", i + 1, candidates.size(),
               candidates[i]["cost"].get<double>(), plain(candidates[i]["plan"]));
  }
  for (const Json& reason : variant["slow_because"]) fmt::print("  off the fast path: {}\n", plain(reason));
  if (variant.contains("not_compiled")) fmt::print("  not compiled: {}\n", plain(variant["not_compiled"]));
}

void print_report(const Json& report) {
  for (const char* key : {"spec", "hash", "target", "workspace_bytes"})
    fmt::print("{:<17}{}\n", key, report[key].is_null() ? "unbounded" : plain(report[key]));
  fmt::print("\n");
  for (const Json& operand : report["operands"]) {
    fmt::print("{:<13}{:<8}{:<6}{}, strides {}, align {}\n", plain(operand["name"]), plain(operand["access"]),
               plain(operand["dtype"]), plain(operand["shape"]), plain(operand["strides"]),
               plain(operand["align"]));
  }
  for (const Json& temporary : report["temporaries"])
    fmt::print("in the workspace: {}, {} {}\n", plain(temporary["name"]), plain(temporary["dtype"]),
               plain(temporary["shape"]));
  std::set<std::string> seen;
  for (const Json& variant : report["variants"]) print_variant(variant, seen.insert(variant["key"]).second);
}

}  // namespace

int ExplainCommand::operator()(Options options) const {
  const Spec parsed = Spec::read(spec);
  options.target = choose_target(target, "sm_90a");
  const Loader loader(options);
  const std::vector<RowRange> ranges = loader.ranges(parsed);
  std::vector<Variant> variants;  // Each binary once.
  std::vector<size_t> variant_of_range;
  for (const RowRange rows : ranges) {
    Variant variant = loader.variant(parsed, rows);
    variant_of_range.push_back(std::ranges::find_if(variants,
                                                    [&](const Variant& known) {
                                                      return known.key == variant.key &&
                                                             known.plan.name == variant.plan.name;
                                                    }) -
                               variants.begin());
    if (variant_of_range.back() == variants.size()) variants.push_back(std::move(variant));
  }
  if (source && !json) {
    for (const Variant& variant : variants) fmt::print("{}\n", variant.source.text);
    return 0;
  }

  std::vector<Json> binaries(variants.size());
  parallel_for(variants.size(), usable_cores(), [&](size_t i) {
    binaries[i] = describe(variants[i]);
    if (source) binaries[i]["source"] = variants[i].source.text;
  });
  std::vector<Json> described(ranges.size());
  parallel_for(ranges.size(), usable_cores(), [&](size_t i) {
    described[i] = describe(parsed, loader.target(), ranges[i]);
    described[i].update(binaries[variant_of_range[i]]);
  });
  const Workspace workspace = parsed.parsed().op->workspace(loader.target());
  const auto most_bytes = workspace.most_bytes(parsed.parsed().dims);
  Json report = {{"spec", Json::parse(parsed.canonical())},
                 {"hash", parsed.hash()},
                 {"target", name_of(loader.target())},
                 {"workspace_bytes", most_bytes ? Json(*most_bytes) : Json()},
                 {"temporaries", Json::array()}};
  for (const Temporary& temporary : workspace.temporaries) {
    if (!temporary.inside) report["temporaries"].push_back(describe(temporary.tensor, parsed.parsed().dims));
  }
  for (const Operand& operand : parsed.parsed().operands)
    report["operands"].push_back(describe(operand, parsed.parsed().dims));
  report["variants"] = described;
  if (json) {
    fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
  } else {
    print_report(report);
  }
  return 0;
}

}  // namespace jit::tools
