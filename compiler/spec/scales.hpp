#pragma once

#include <cstdint>
#include <string>

#include "compiler/spec/reader.hpp"

namespace jit {

// Which elements of a matrix share a scale, and how the scales lie in memory. `quantize` writes what
// `dequantize` and `gemm` read.
struct ScaleGrid {
  enum class Block : std::uint8_t { tensor, row, tile };
  enum class Layout : std::uint8_t { plain, gemm };

  Block block = Block::tensor;
  i64 rows = 1;  // Of a tile.
  i64 cols = 1;
  Layout layout = Layout::plain;

  // Keys that are absent keep their values.
  void read(const Node& block_key, const Node& layout_key);
  void record(SpecReader& spec, const std::string& block_path, const std::string& layout_path) const;

  Shape shape_for(const Shape& data) const;
  // `scales`, whatever its layout, as [..., row blocks, column blocks] of this rank. The extents include
  // the layout's padding, and a scale that covers a whole axis has stride 0 along it.
  Operand view(const Operand& scales, int rank) const;
};

// An input {"block": ..., "layout": ...} that scales `data`.
struct ScaleInput {
  ScaleGrid grid;
  Operand operand;

  // With `may_be_e8m0` it may be exponents as u8, four to an aligned word, for blocks of 32 columns.
  static ScaleInput read(SpecReader& spec, const std::string& name, const Operand& data,
                         bool may_be_e8m0 = false);
};

}  // namespace jit
