#include "tools/kernjit/bench/workload.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "compiler/ops/attention/attention.hpp"
#include "compiler/ops/moe/moe.hpp"
#include "compiler/plan/op.hpp"
#include "compiler/spec/parsed.hpp"
#include "runtime/launch/binding.hpp"
#include "runtime/launch/driver.hpp"
#include "tools/kernjit/bench/indices.hpp"
#include "tools/kernjit/bench/random_weights.hpp"
#include "tools/kernjit/run/run.hpp"

namespace jit::tools {
namespace {

constexpr i64 kRotationBytes = 200'000'000;
constexpr i64 kMostSets = 64;
constexpr i64 kFewestRoutings = 4;  // A layer's time follows how many experts a draw happens to hit.
constexpr i64 kMostMemory = 8'000'000'000;
constexpr i64 kTypicalExtent = 4096;
constexpr i64 kTypicalSequences = 16;

size_t pitch_of(const OperandInfo& operand) {
  return round_up(static_cast<i64>(operand.bytes), std::max(operand.align, 256));
}

const Moe* as_moe(const Spec& spec) { return dynamic_cast<const Moe*>(spec.parsed().op.get()); }

const std::vector<i64>& shape_of(std::span<const OperandInfo> all, std::string_view name) {
  return std::ranges::find(all, name, &OperandInfo::name)->shape;
}

i64 total_bytes(std::span<const OperandInfo> all) {
  return std::transform_reduce(all.begin(), all.end(), i64{0}, std::plus(),
                               [](const OperandInfo& operand) { return static_cast<i64>(operand.bytes); });
}

// Of a moe, only the experts that some token is expected to choose.
i64 touched_bytes(const Spec& spec, std::span<const OperandInfo> all) {
  if (as_moe(spec) == nullptr) return total_bytes(all);
  const std::vector<i64>& ids = shape_of(all, "ids");
  const double chance = std::min(static_cast<double>(ids[1]) / static_cast<double>(count_of_ids(all)), 1.0);
  const double idle = std::pow(1 - chance, ids[0]);
  i64 bytes = total_bytes(all);
  for (const OperandInfo& operand : all) {
    if (operand.name == "w1" || operand.name == "w2")
      bytes -= std::llround(idle * static_cast<double>(operand.bytes));
  }
  return bytes;
}

// A dense run of indices, as an operand holds it in one set.
std::string memory_of(const OperandInfo& operand, const std::vector<i64>& values) {
  std::string memory;
  for (const i64& value : values)
    memory.append(reinterpret_cast<const char*>(&value), size_of(operand.dtype));
  memory.resize(pitch_of(operand));
  return memory;
}

// Up to 256 rows decode, and more are chunks of a prefill. The cache holds what the table names, up to a
// bound.
std::vector<std::pair<Extent, i64>> typical_attention(const Attention& op, i64 rows) {
  constexpr i64 kMostDecoding = 256, kShortestContext = 1024, kMostTokens = 1 << 18;
  const i64 sequences = op.table.sequences().constant().value_or(
      op.q_starts && rows > kMostDecoding ? kTypicalSequences : std::max<i64>(rows, 1));
  const i64 sharers = std::max<i64>(sequences, 1);
  const i64 context =
      std::max(std::clamp(kMostTokens / sharers, kShortestContext, kTypicalExtent), rows / sharers);
  const i64 page = op.keys.block_size;
  return {
      {op.table.sequences(), sequences},
      {op.table.blocks.extent(1), ceil_div(context, page)},
      {op.keys.data.extent(0), std::min(sequences * ceil_div(context, page), ceil_div(kMostTokens, page))}};
}

}  // namespace

const Quantize* cast_of(const Spec& spec) {
  const Op* op = spec.parsed().op.get();
  if (const auto* gemm = dynamic_cast<const Gemm*>(op); gemm != nullptr && gemm->cast) return &*gemm->cast;
  const auto* attention = dynamic_cast<const Attention*>(op);
  return attention != nullptr && attention->cast ? &*attention->cast : nullptr;
}

bool quantizes_a_product(const Spec& spec) { return as_moe(spec) != nullptr || cast_of(spec) != nullptr; }

size_t count_of_sets(const Spec& spec, std::span<const OperandInfo> all) {
  const i64 sets = std::min(ceil_div(kRotationBytes, std::max<i64>(touched_bytes(spec, all), 1)), kMostSets);
  if (as_moe(spec) == nullptr) return sets;
  return std::clamp<i64>(kMostMemory / total_bytes(all), 1, std::max(sets, kFewestRoutings));
}

Noise noise_for(const Spec& spec, const OperandInfo& operand, std::span<const OperandInfo> all) {
  const std::string& name = operand.name;
  const bool is_moe = as_moe(spec) != nullptr;
  const auto about = [](float mean) { return Noise{mean, mean / 5}; };
  // These keep a product near 1. Else it would saturate under a static scale, or overflow f16.
  const auto* gemm = dynamic_cast<const Gemm*>(spec.parsed().op.get());
  const bool of_b =
      gemm != nullptr && std::ranges::any_of(gemm->weights(), [&](const Gemm::WeightPart& part) {
        return part.b.scales.name == name;
      });
  if (is_moe ? name == "w1_scale" || name == "w2_scale" : of_b && quantizes_a_product(spec)) {
    const i64 depth = std::max<i64>(shape_of(all, name.substr(0, name.find('_'))).back(), 1);
    return about((is_moe ? 0.01F : 0.005F) / std::sqrt(static_cast<float>(depth)));
  }
  if (is_moe && (name == "w1" || name == "w2") && size_of(operand.dtype) == 2)
    return {0, 1 / std::sqrt(static_cast<float>(operand.shape.back()))};
  if (is_moe && name == "weights") return about(0.5F);  // One near 0 would hide its expert from a check.
  if (name == "bias" && all.front().name == "logits") return {0, 0.1F};  // Or it alone would choose.
  if (name.find("scale") != std::string::npos) return {0.02F, 0.004F};
  return {0, size_of(operand.dtype) == 1 ? 100.0F : 1.0F};  // As quantizing leaves FP8.
}

Workload::Workload(Gpu& gpu, const Spec& spec, const DimValues& dims)
    : spec_(spec),
      operands_(spec.operands(dims)),
      sets_(count_of_sets(spec, operands_)),
      layout_(spec.parsed().op->workspace(cuda::target_of(cuda::current_device()))),
      workspace_(layout_.bytes(dim_values(spec.parsed().dims, dims)), true) {
  for (const OperandInfo& operand : operands_) {
    const Buffer& buffer = buffers_.emplace_back(pitch_of(operand) * sets_, true);
    if (operand.dtype < DType::i32) {
      const Noise noise = noise_for(spec, operand, operands_);
      gpu.fill(buffer, operand.dtype, noise.mean, noise.deviation);
    } else if (operand.access == Access::write) {
      buffer.fill(0xff);
    } else if (operand.dtype != DType::u8) {
      std::string all;
      for (size_t set = 0; set < sets_; ++set)
        all += memory_of(operand, random_indices(spec, operand, operands_, set));
      buffer.write(0, all);
    } else if (operand.name.ends_with("scale")) {  // e8m0.
      buffer.fill(127 + std::ilogb(noise_for(spec, operand, operands_).mean));
    }
  }
  gpu.synchronize();
  for (const OperandInfo& operand : operands_) {
    const auto weights = RandomWeights::of(spec, operand.name);
    if (!weights) continue;
    Runtime packer({.target = "cuda"});
    const HostTensors packed = weights->pack(packer);
    set_bytes(operand.name, packed.at("packed").bytes);
    set_bytes(operand.name + "_scale", packed.at("packed_scale").bytes);
  }
}

void Workload::set_bytes(std::string_view name, std::string_view bytes) {
  const OperandInfo& operand = operands_.at(find(name));
  for (size_t set = 0; set < sets_; ++set)
    buffer(name).write(set * pitch_of(operand), bytes.substr(0, pitch_of(operand)));
}

size_t Workload::find(std::string_view name) const {
  return std::ranges::find(operands_, name, &OperandInfo::name) - operands_.begin();
}

bool Workload::has(std::string_view name) const { return find(name) < operands_.size(); }

i64 Workload::bytes() const { return touched_bytes(spec_, operands_); }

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
  set_bytes(name, memory_of(operands_.at(find(name)), values));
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
  const auto prefer = [&](const Extent& extent, i64 value) {
    const auto dim = extent.as_dim();
    if (dim && !dims.contains(parsed.dims[*dim].name))
      dims[parsed.dims[*dim].name] = values[*dim] = nearest(*dim, value);
  };
  if (const auto* attention = dynamic_cast<const Attention*>(parsed.op.get())) {
    prefer(attention->rows(), rows);
    for (const auto& [extent, value] : typical_attention(*attention, attention->rows().evaluate(values)))
      prefer(extent, value);
  }
  // First, or all the rows would go to sequences of one token each.
  const auto table = std::ranges::find(parsed.operands, "block_table", &Operand::name);
  if (table != parsed.operands.end()) prefer(table->extent(0), kTypicalSequences);
  // Where the map's length is a name, the planner expects every expert to be here.
  if (const Moe* moe = as_moe(spec); moe != nullptr && moe->expert_map)
    prefer(moe->expert_map->extent(0), moe->experts());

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
