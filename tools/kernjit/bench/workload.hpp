#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "compiler/plan/workspace.hpp"
#include "tools/kernjit/bench/gpu.hpp"

namespace jit {
struct Quantize;
}

namespace jit::tools {

// Random operands for a spec, in enough sets that a rotation through them is not served by L2.
// Indices are valid: uneven group sizes, full row counts, distinct slots, positions within the table. Packed
// weights are those of RandomWeights.
class Workload {
 public:
  Workload(Gpu& gpu, const Spec& spec, const DimValues& dims);

  const Spec& spec() const { return spec_; }
  const std::vector<OperandInfo>& operands() const { return operands_; }
  size_t sets() const { return sets_; }
  // That one launch reads or writes.
  i64 bytes() const;

  bool has(std::string_view name) const;
  Tensor tensor(std::string_view name, size_t set = 0) const;
  std::vector<Argument> arguments(size_t set) const;
  const Workspace& workspace_layout() const { return layout_; }
  LaunchOptions options(bool overlap) const { return {workspace_.data(), workspace_.size(), 0, overlap}; }

  // Of an i32 or i64 operand that is dense. Every set gets the same.
  void set_indices(std::string_view name, const std::vector<i64>& values);
  std::vector<i64> indices(std::string_view name) const;

  // All sets of one operand, the first at the start.
  const Buffer& buffer(std::string_view name) const { return buffers_[find(name)]; }

 private:
  size_t find(std::string_view name) const;
  void set_bytes(std::string_view name, std::string_view bytes);  // Of each set.

  Spec spec_;
  std::vector<OperandInfo> operands_;
  size_t sets_;
  std::vector<Buffer> buffers_;
  Workspace layout_;
  Buffer workspace_;
};

// The recipe of a GEMM or of attention, or null.
const Quantize* cast_of(const Spec& spec);
// A moe, or an op that has such a cast.
bool quantizes_a_product(const Spec& spec);

// What a Workload of these operands has: its sets, and the values of an operand that is not of indices.
size_t count_of_sets(const Spec& spec, std::span<const OperandInfo> all);
struct Noise {
  float mean, deviation;
};
Noise noise_for(const Spec& spec, const OperandInfo& operand, std::span<const OperandInfo> all);

// A value for each name: `rows` or the nearest below it for the row dimension, and a typical one for the
// rest.
DimValues sample_dims(const Spec& spec, i64 rows);

}  // namespace jit::tools
