#include "tools/kernjit/bench/workload.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "compiler/plan/op.hpp"
#include "compiler/spec/parsed.hpp"
#include "runtime/launch/driver.hpp"
#include "tools/kernjit/bench/indices.hpp"
#include "tools/kernjit/run/run.hpp"

namespace jit::tools {
namespace {

constexpr i64 kRotationBytes = 200'000'000;
constexpr i64 kMostSets = 64;
constexpr i64 kTypicalExtent = 4096;
constexpr i64 kTypicalSequences = 16;

size_t pitch_of(const OperandInfo& operand) {
  return round_up(static_cast<i64>(operand.bytes), std::max(operand.align, 256));
}

}  // namespace

Workload::Workload(Gpu& gpu, const Spec& spec, const DimValues& dims)
    : spec_(spec),
      operands_(spec.operands(dims)),
      sets_(std::min(ceil_div(kRotationBytes, std::max<i64>(bytes(), 1)), kMostSets)),
      layout_(spec.parsed().op->workspace(cuda::target_of(cuda::current_device()))),
      workspace_(layout_.bytes(dim_values(spec.parsed().dims, dims)), true) {
  for (const OperandInfo& operand : operands_) {
    const Buffer& buffer = buffers_.emplace_back(pitch_of(operand) * sets_, true);
    if (operand.dtype >= DType::i32) {
      set_indices(operand.name, random_indices(spec, operand, operands_));
    } else if (operand.name.find("scale") != std::string::npos) {
      gpu.fill(buffer, operand.dtype, 0.02F, 0.004F);
    } else {
      gpu.fill(buffer, operand.dtype, 0, size_of(operand.dtype) == 1 ? 100 : 1);  // As quantizing leaves FP8.
    }
  }
  gpu.synchronize();
}

size_t Workload::find(std::string_view name) const {
  return std::ranges::find(operands_, name, &OperandInfo::name) - operands_.begin();
}

bool Workload::has(std::string_view name) const { return find(name) < operands_.size(); }

i64 Workload::bytes() const {
  return std::transform_reduce(operands_.begin(), operands_.end(), i64{0}, std::plus(),
                               [](const OperandInfo& operand) { return static_cast<i64>(operand.bytes); });
}

Tensor Workload::tensor(std::string_view name, size_t set) const {
  const OperandInfo& operand = operands_.at(find(name));
  return {buffer(name).data() + set * pitch_of(operand), operand.dtype, operand.shape, operand.strides};
}

std::vector<Argument> Workload::arguments(size_t set) const {
  std::vector<Argument> arguments;
  for (const OperandInfo& operand : operands_) arguments.push_back({operand.name, tensor(operand.name, set)});
  return arguments;
}

void Workload::set_indices(std::string_view name, const std::vector<i64>& values) {
  const OperandInfo& operand = operands_.at(find(name));
  std::string one;
  for (const i64& value : values) one.append(reinterpret_cast<const char*>(&value), size_of(operand.dtype));
  one.resize(pitch_of(operand));
  std::string all;
  for (size_t set = 0; set < sets_; ++set) all += one;
  buffer(name).write(0, all);
}

std::vector<i64> Workload::indices(std::string_view name) const {
  const OperandInfo& operand = operands_.at(find(name));
  const std::string bytes = buffer(name).read(0, operand.bytes);
  const size_t width = size_of(operand.dtype);
  std::vector<i64> values(bytes.size() / width);
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&values[i], &bytes[i * width], width);
    if (operand.dtype == DType::i32) values[i] = static_cast<std::int32_t>(values[i]);
  }
  return values;
}

DimValues sample_dims(const Spec& spec, i64 rows) {
  const Spec::Parsed& parsed = spec.parsed();
  const auto nearest = [&](size_t dim, i64 value) {
    const Dim& bounds = parsed.dims[dim];
    return round_up(std::max({std::min(value, bounds.max) - bounds.multiple_of + 1, bounds.min, i64{1}}),
                    bounds.multiple_of);
  };
  std::vector<i64> values(parsed.dims.size());
  for (size_t dim = 0; dim < values.size(); ++dim) values[dim] = nearest(dim, 1);

  DimValues dims;
  // First, or all the rows would go to sequences of one token each.
  const auto table = std::ranges::find(parsed.operands, "block_table", &Operand::name);
  if (const auto dim = table == parsed.operands.end() ? std::nullopt : table->extent(0).as_dim())
    dims[parsed.dims[*dim].name] = values[*dim] = nearest(*dim, kTypicalSequences);

  for (const Operand& operand : parsed.operands) {
    for (const Extent& extent : operand.shape) {
      const auto dim = extent.as_dim();
      if (!dim || dims.contains(parsed.dims[*dim].name)) continue;
      const i64 rows_before = parsed.op->rows().evaluate(values);
      const i64 least = std::exchange(values[*dim], 0);
      const bool counts_rows = rows_before != 0 && parsed.op->rows().evaluate(values) == 0;
      values[*dim] = nearest(*dim, counts_rows ? rows * least / rows_before : kTypicalExtent);
      dims[parsed.dims[*dim].name] = values[*dim];
    }
  }
  return with_named_strides(spec, dims);
}

}  // namespace jit::tools
