#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "compiler/expression/formula.hpp"
#include "compiler/ops/gemm/flags.hpp"
#include "compiler/ops/pack4/packing.hpp"
#include "compiler/ops/quantize/quantize.hpp"
#include "compiler/plan/op.hpp"
#include "compiler/spec/scales.hpp"

namespace jit {

// Read in spec.cpp. legal.cpp lists the tiles that fit and offered.cpp the useful ones, cost.cpp scores them,
// table.cpp picks one for each number of rows, and plan.cpp makes the launch.
struct Gemm final : Op, GemmFlags {
  static constexpr int kDepth = 128;          // Of K in one step; see templates/gemm/gemm.hpp.
  static constexpr int kMostParts = 4;        // Of a step.
  static constexpr int kScaledColumns = 128;  // See templates/gemm/gemm_cast.hpp.

  static constexpr i64 kLargestExtent = i64{1} << 30;  // TMA's coordinates and the kernels' are 32-bit.

  static constexpr size_t kMostWeightParts = 4;

  enum class Groups : std::uint8_t { none, stacked, masked };

  // Views are [batch, rows, columns]. With stacked groups, those of a and out have one batch of stride 0.
  struct Factor {
    Operand codes;
    Operand scales;  // Unless the codes have 16 bits.
    ScaleGrid grid;
    // Of 4-bit weights. Then `codes` only gives the shape and the type that they widen to beside FP8 tokens,
    // and `scales` are those of whole rows.
    struct Packed {
      Packing packing;
      Operand bytes;
    };
    std::optional<Packed> packed = {};

    int bytes() const { return size_of(codes.dtype); }
    bool scaled() const { return bytes() == 1; }
    bool has_exponents() const { return scales.dtype == DType::u8; }  // As e8m0.
    bool block_scaled() const { return grid.block == ScaleGrid::Block::tile; }
  };

  // One of the matrices that b is joined from. The "parts" of a step, below, are another thing.
  struct WeightPart {
    Factor b;
    std::optional<Operand> bias;
  };

  Factor a, b;
  // None, or at least two that have rows. Then `b` and `bias` only give the types, the kind of scale and the
  // joined shape.
  std::vector<WeightPart> weight_parts;
  Operand out;  // With a recipe: FP8 if `casts_itself`, else cast->x.
  // With a recipe: from the rounded result, in the workspace, to the output. See cast.hpp.
  std::optional<Quantize> cast;
  std::optional<Operand> bias;
  Groups groups = Groups::none;
  std::optional<Operand> counts;     // group_sizes or row_counts.
  bool early_counts = false;         // They were final before the previous kernel let this one start.
  std::optional<Operand> sources;    // Of stacked groups: for each row of a, the row of memory that holds it.
  std::optional<Operand> k_ends;     // Each group of K is a batch, along which a and b have stride 0.
  std::optional<i64> expected_rows;  // In one group.
  Formula epilogue;                  // If it is gated, b holds all gate rows and then all up rows.
  std::vector<Dim> dims;

  const Extent& batches() const { return b.codes.extent(0); }
  const Extent& n() const { return b.codes.extent(1); }
  const Extent& k() const { return b.codes.extent(2); }
  // The parts of b, or b as the only one.
  std::vector<WeightPart> weights() const;
  // Whether gate and up are a part each. Otherwise parts lie side by side in the output, with seams between.
  bool paired() const { return epilogue.gated && !weight_parts.empty(); }
  // Of the columns at which the seams lie; 0 with none. Each part's tiles begin at its seam.
  i64 seam_divisor() const;
  // Of the output or an epilogue's input, as tiles may access it.
  int vector_width(const Operand& operand) const;
  // Of a step, with a scale each: up to four, for blocks of 32 columns.
  int parts() const;
  // Whether the weights pass through registers, to become the type that the tensor cores take.
  bool widens() const { return b.packed || b.bytes() < a.bytes(); }
  Widening widening() const;
  // Whether the threads have about as much to do in a step as the tensor cores, or more.
  bool keeps_threads_busy() const { return widens() || parts() == kMostParts; }
  // Whether the widened weights include all their scales along K.
  bool folds_scales() const;
  // How often in a step the sums move from the tensor cores to float32.
  int promotions() const;
  double bytes_of_a_weight() const;
  // Ranges of rows are this much longer for stacked groups, where what counts is the rows of one.
  i64 row_scale() const;

  bool uses_wgmma(Target target) const;
  // Whether a tile can hold all that one of the recipe's scales depends on.
  static bool tile_may_cast(const Recipe& recipe);
  bool seams_allow_cast() const { return seam_divisor() % kScaledColumns == 0; }
  // Whether all wgmma tiles cast. Widened weights need swapped tiles, and a wide one that splits K cannot.
  bool casts_itself(const Recipe& recipe) const {
    return tile_may_cast(recipe) && seams_allow_cast() && !widens();
  }
  bool casts_itself() const { return cast && casts_itself(cast->recipe); }
  // Whether a quantize follows the GEMM kernel in any plan.
  bool casts_later(Target target) const;
  // The columns of the output that are cast together. A tile holds a multiple of them, or a cluster does.
  int cast_columns() const;

  Workspace workspace(Target target) const override;
  Extent rows() const override { return a.codes.extent(1); }
  std::vector<i64> row_limits(Target target) const override;
  std::vector<Candidate> candidates(Target target, RowRange rows) const override {
    return candidates(target, rows, false);
  }
  // With `rows_move`, only plans that give a row the same bits wherever it lies in `a`.
  std::vector<Candidate> candidates(Target target, RowRange rows, bool rows_move) const;
  std::optional<Candidate> candidate_named(Target target, RowRange rows,
                                           std::string_view name) const override {
    return candidate_named(target, rows, name, false);
  }
  std::optional<Candidate> candidate_named(Target target, RowRange rows, std::string_view name,
                                           bool rows_move) const;
  std::span<const TableEntry> table(Target target) const override;

 private:
  // Made on first need, since it takes milliseconds.
  mutable std::once_flag table_made_;
  mutable std::vector<TableEntry> table_;
};

}  // namespace jit
