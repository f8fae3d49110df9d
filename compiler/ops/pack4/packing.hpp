#pragma once

#include <string>

#include "compiler/ops/pack4/formats.hpp"
#include "compiler/plan/plan.hpp"
#include "compiler/spec/reader.hpp"

namespace jit {

// How 4-bit weights were packed: what `pack4` and their readers must agree on. See
// templates/pack4/packed.hpp.
struct Packing {
  static constexpr int kChunk = 32, kStep = 128, kUnitRows = 8;
  static constexpr i64 kLargestExtent = i64{1} << 30;

  const PackedFormat* format = nullptr;
  Shape shape;  // Of the weights: [N, K] or [B, N, K].
  i64 group = 0;
  DType scale_dtype = DType::u8;
  bool has_zeros = false;

  // From the object under `key`, such as "b_packing".
  static Packing read(SpecReader& spec, const std::string& key);

  // The parts of that which `pack4` shares. `path` is where the canonical form has them.
  void read_format(SpecReader& spec, const Node& holder, const std::string& path);
  void check_group(const Node& place) const;
  void read_scale_dtype(const Node& node);
  void check_zeros(const Node& place) const;

  std::string_view name() const { return format->name; }
  int step_scales() const;  // That a row has in each step.
  int unit_bytes() const;

  // The two operands that hold the weights.
  Operand read_bytes(SpecReader& spec, const std::string& name, Access access) const;
  Operand read_row_scales(SpecReader& spec, const std::string& name, Access access) const;

  // What templates/pack4/packed.hpp needs.
  void describe(Launch& launch) const;
};

}  // namespace jit
