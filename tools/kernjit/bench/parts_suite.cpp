#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/suite.hpp"

// Weights in parts against the same weights joined, on the layers of Qwen3-8B.
namespace jit::tools {
namespace {

constexpr i64 kHidden = 4096;
// The two may split K in different ways, and SwiGLU magnifies what fast accumulation then loses.
constexpr Tolerance kAlike{.rtol = 0x1p-5, .atol = 0.25, .norm = 0.01};

struct Layer {
  std::string format;  // A recipe, or int4.
  i64 m;
  std::vector<i64> rows;  // Two parts are gate and up.

  Product product(i64 n) const {
    Product result{.recipe = format, .m = m, .n = n, .k = kHidden, .constant_weights = true};
    if (format == "int4") result.recipe = "rowwise-precise", result.format = format;
    return result;
  }

  Product whole() const { return product(std::reduce(rows.begin(), rows.end())); }

  GemmSpec joined() const {
    GemmSpec spec = whole().spec();
    if (rows.size() == 2) spec.activation = "swiglu";
    return spec;
  }

  GemmSpec in_parts() const {
    GemmSpec spec = joined();
    spec.b = {};
    spec.b_scale = {};
    spec.b_packing.reset();
    for (const i64 n : rows) {
      const GemmSpec alone = product(n).spec();
      spec.b_parts.push_back({.codes = alone.b, .scale = alone.b_scale, .packing = alone.b_packing});
    }
    return spec;
  }
};

std::string bytes_of(const Workload& workload, const std::string& name) {
  const auto operand = std::ranges::find(workload.operands(), name, &OperandInfo::name);
  return workload.buffer(name).read(0, operand->bytes);
}

// The parts' operands of set 0, one after the other within each of `runs`.
std::string joined_bytes(const Workload& workload, size_t parts, std::string_view suffix, size_t runs) {
  std::vector<std::string> all;
  for (size_t i = 0; i < parts; ++i) all.push_back(bytes_of(workload, fmt::format("b{}{}", i, suffix)));
  std::string joined;
  for (size_t run = 0; run < runs; ++run) {
    for (const std::string& part : all) joined.append(part, run * part.size() / runs, part.size() / runs);
  }
  return joined;
}

double check(const Trial& trial, const Layer& layer) {
  const Workload joined(trial.gpu, layer.joined(), {{"M", layer.m}});
  for (const char* name : {"a", "a_scale"}) joined.buffer(name).write(0, bytes_of(trial.workload, name));
  const size_t runs = layer.format == "int4" ? kHidden / 128 : 1;  // Packed weights lie step by step.
  joined.buffer("b").write(0, joined_bytes(trial.workload, layer.rows.size(), "", runs));
  joined.buffer("b_scale").write(0, joined_bytes(trial.workload, layer.rows.size(), "_scale", 1));
  trial.gpu.synchronize();
  trial.runtime.get_kernel(layer.joined())
      .launch(joined.arguments(0), trial.gpu.stream(), joined.options(false));
  const Tensor out = trial.workload.tensor("out");
  return trial.gpu.compare(out, joined.tensor("out"), out.shape[0] * out.shape[1], kAlike);
}

Case parts_case(const Layer& layer) {
  return {.shape = fmt::format("{}x({})x{} {}", layer.m, fmt::join(layer.rows, "+"), kHidden, layer.format),
          .spec = layer.in_parts(),
          .flops = layer.whole().flops(),
          .check = [=](const Trial& trial) { return check(trial, layer); },
          .rivals = own_kernel(layer.joined())};
}

}  // namespace

std::vector<Suite> parts_suites() {
  Suite suite{.name = "parts", .in_all = false};
  for (const char* format : {"block", "rowwise", "int4"}) {
    for (const std::vector<i64>& rows : {std::vector<i64>{4096, 1024, 1024}, {12288, 12288}}) {
      for (const i64 m : {1, 128, 4096}) suite.cases.push_back(parts_case({format, m, rows}));
    }
  }
  return {suite};
}

}  // namespace jit::tools
