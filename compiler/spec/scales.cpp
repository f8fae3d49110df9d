#include "compiler/spec/scales.hpp"

namespace jit {
namespace {

constexpr i64 kLargestBlock = 1 << 20;
const Words kBlockNames = {"tensor", "row"};
const Words kLayoutNames = {"plain", "gemm"};

// A kernel copies the four exponents of 128 columns as one word.
void check_exponents(const SpecReader& spec, const ScaleGrid& grid, const Operand& scales) {
  const Node node = spec[scales.name];
  if (grid.cols != 32 || grid.layout != ScaleGrid::Layout::plain)
    node["dtype"].fail(
        "e8m0 scales are for blocks of 32 columns, in the plain layout: convert others to f32");
  if (scales.align < 4) node["align"].fail("e8m0 scales are aligned to 4 bytes");
  for (int axis = 0; axis < scales.rank(); ++axis) {
    const Extent& stride = scales.stride(axis);
    if (axis == scales.rank() - 1 ? stride == 1 : stride.known_divisor(spec.dims()) % 4 == 0) continue;
    node["strides"].fail(
        "the rows of e8m0 scales are contiguous, and begin at multiples of 4: pad them, or convert to f32");
  }
}

}  // namespace

void ScaleGrid::read(const Node& block_key, const Node& layout_key) {
  if (block_key.is_array()) {
    const auto sides = block_key.items(2, 2);
    block = Block::tile;
    rows = sides[0].integer(1, kLargestBlock);
    cols = sides[1].integer(1, kLargestBlock);
  } else if (block_key) {
    const auto named = block_key.is_string() ? find_word(block_key.string(), kBlockNames) : std::nullopt;
    if (!named) block_key.fail(R"(expected "tensor", "row" or [rows, columns])");
    block = static_cast<Block>(*named);
    rows = cols = 1;
  }
  layout = layout_key.word_or(layout, kLayoutNames);
  if (block != Block::tile) layout = Layout::plain;  // These have only one.
}

void ScaleGrid::record(SpecReader& spec, const std::string& block_path,
                       const std::string& layout_path) const {
  if (block == Block::tile) {
    spec.record(block_path, std::vector{rows, cols});
  } else {
    spec.record(block_path, std::string(kBlockNames[static_cast<size_t>(block)]));
  }
  if (layout == Layout::gemm) spec.record(layout_path, std::string("gemm"));
}

Shape ScaleGrid::shape_for(const Shape& data) const {
  if (block == Block::tensor || (block == Block::row && data.size() == 1)) return {1};
  Shape shape(data.begin(), data.end() - 1);
  if (block == Block::row) return shape;

  const Extent down = data.size() == 1 ? 1 : ceil_div(shape.back(), rows);
  const Extent across = ceil_div(data.back(), cols);
  if (!shape.empty()) shape.pop_back();
  if (layout == Layout::plain) {
    shape.insert(shape.end(), {down, across});
  } else if (rows == 1) {
    shape.insert(shape.end(), {across, round_up(down, 4)});
  } else {
    shape.insert(shape.end(), {down, round_up(across, 4)});
  }
  return shape;
}

Operand ScaleGrid::view(const Operand& scales, int rank) const {
  Operand result = scales;
  if (block == Block::tensor) result.strides = {0};
  if (block == Block::row) result = scales.with_axis(scales.rank());
  if (layout == Layout::gemm && rows == 1) result = scales.transposed();
  return result.with_rank(rank);
}

ScaleInput ScaleInput::read(SpecReader& spec, const std::string& name, const Operand& data,
                            bool may_be_e8m0) {
  const Node node = spec[name];
  const Words own_keys = {"block", "layout"};
  if (!node["block"]) {
    node.allow_keys({"block", "layout", "dtype", "shape", "strides", "align"});
    node["block"].fail(R"(say what shares a scale: "tensor", "row" or [rows, columns])");
  }
  ScaleGrid grid;
  grid.read(node["block"], node["layout"]);
  grid.record(spec, name + "/block", name + "/layout");
  const DTypes dtypes = may_be_e8m0 ? DTypes{DType::f32, DType::u8} : DTypes{DType::f32};
  const bool e8m0 = node["dtype"] && read_dtype(node["dtype"], dtypes) == DType::u8;
  const Operand scales = spec.operand(name, {.dtypes = dtypes,
                                             .default_dtype = DType::f32,
                                             .shape = grid.shape_for(data.shape),
                                             .element_aligned = !e8m0,
                                             .other_keys = own_keys});
  if (e8m0) check_exponents(spec, grid, scales);
  return {grid, scales};
}

}  // namespace jit
