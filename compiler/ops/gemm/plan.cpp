#include <algorithm>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/ops/gemm/cast.hpp"
#include "compiler/ops/gemm/tile.hpp"

namespace jit {
namespace {

using Groups = Gemm::Groups;

void describe_output(const Gemm& op, bool quantizes, Launch& launch) {
  const Operand out = !op.cast ? op.out : (quantizes ? op.cast->outputs[0].q : op.cast->x).with_rank(3);
  launch.view("out", out);
  launch.constant("kOutWidth", op.vector_width(out));
  launch.constant("kQuantizes", quantizes);
  if (op.cast && quantizes) {
    op.cast->describe_scaling(launch);
    launch.view("out_scale", op.cast->recipe.grid.view(op.cast->outputs[0].scale, 4));
  } else {
    launch.type("Out", out.dtype);
  }
}

// Each view takes the number of a part.
void describe_weights(const Gemm& op, Launch& launch) {
  member::Views codes, scales, packed, biases;
  int biased = 0;
  for (const auto& [b, bias] : op.weights()) {
    if (bias) biased |= 1 << codes.size();
    codes.push_back(b.codes);
    scales.push_back(b.scales);
    if (b.packed) packed.push_back(b.packed->bytes);
    if (op.bias) biases.push_back(bias.value_or(*op.bias));
  }
  launch.constant("kExponentsB", op.b.has_exponents());
  launch.constant("kWeightParts", codes.size());
  launch.constant("kBiasedParts", biased);
  i64 seam = 0;
  for (size_t i = 1; i < Gemm::kMostWeightParts && op.seam_divisor() != 0; ++i) {
    if (i < codes.size()) seam += codes[i - 1].extent(1).evaluate({});
    launch.constant(fmt::format("kSeam{}", i), seam);
  }
  launch.add("b", codes);
  if (op.b.scaled()) launch.add("b_scale", scales);
  if (op.bias) launch.add("bias", biases);
  if (op.b.packed) {
    op.b.packed->packing.describe(launch);
    launch.add("packed", packed);
  } else {
    launch.enumerator("kPacking", "Packing", "none");
  }
}

// What templates/gemm/gemm.hpp needs.
Launch begin(const Gemm& op, std::string file, int tile_m, int tile_n, bool casts) {
  constexpr std::string_view kGroupNames[] = {"none", "stacked", "masked"};
  Launch launch{.file = std::move(file)};
  launch.type("Bias", op.bias ? op.bias->dtype : DType::f32);
  launch.constant("kTileM", tile_m);
  launch.constant("kTileN", tile_n);
  launch.constant("kParts", op.parts());
  launch.constant("kDividesK", op.k_ends.has_value());
  launch.constant("kGathers", op.sources.has_value());
  launch.constant("kHasBias", op.bias.has_value());
  for (const GemmFlag& flag : kGemmFlags) launch.constant(flag.constant, op.*flag.member);
  launch.enumerator("kGroups", "Groups", kGroupNames[static_cast<int>(op.groups)]);
  for (const auto& [letter, factor] : {std::pair{'A', &op.a}, {'B', &op.b}}) {
    launch.type({letter}, factor->codes.dtype);
    launch.constant(fmt::format("kScaleRows{}", letter),
                    factor->grid.block == ScaleGrid::Block::tensor ? 0 : factor->grid.rows);
    launch.constant(fmt::format("kScaleParts{}", letter),
                    factor->block_scaled() ? factor->grid.cols * op.parts() / Gemm::kDepth : 0);
  }
  launch.view("a", op.a.codes);
  if (op.a.scaled()) launch.view("a_scale", op.a.scales);
  describe_weights(op, launch);
  describe_output(op, casts, launch);
  if (op.counts) launch.view("counts", *op.counts);
  if (op.sources) launch.view("sources", *op.sources);
  if (op.k_ends) launch.view("k_ends", *op.k_ends);
  member::Inputs inputs;
  for (const Operand& input : op.epilogue.inputs)
    inputs.push_back({input.with_rank(3), op.vector_width(input)});
  launch.formula(op.epilogue, std::move(inputs));
  return launch;
}

Extent covered_rows(const Gemm& op, int tile_n) {
  return op.seam_divisor() == 0 ? op.n() : GemmProblem(op, 1).covered_n(tile_n);
}

Launch cpu_launch(const Gemm& op) {
  constexpr int kTile = 32;
  const int columns = op.casts_itself() ? Gemm::kScaledColumns * (op.epilogue.gated ? 2 : 1) : kTile;
  Launch launch = begin(op, "gemm/cpu/gemm.hpp", kTile, columns, op.casts_itself());
  launch.work = op.out.extent(0) * ceil_div(op.rows(), kTile) * ceil_div(covered_rows(op, columns), columns);
  return launch;
}

// Such as "n4096 k7168 1x128 128x128 bf16". Of the names that the user gave, none gets in.
std::string label_of(const Gemm& op, bool casts) {
  std::vector<std::string> words;
  const auto add_extent = [&](char letter, const Extent& extent) {
    if (const auto value = extent.constant()) words.push_back(fmt::format("{}{}", letter, *value));
  };
  if (op.batches() != 1) add_extent(op.counts || op.k_ends ? 'g' : 'b', op.batches());
  add_extent('m', op.rows());
  add_extent('n', op.n());
  add_extent('k', op.k());
  for (const Gemm::Factor* factor : {&op.a, &op.b}) {
    const ScaleGrid& grid = factor->grid;
    words.push_back(!factor->scaled()                      ? std::string(name_of(factor->codes.dtype))
                    : grid.block == ScaleGrid::Block::tile ? fmt::format("{}x{}", grid.rows, grid.cols)
                    : grid.block == ScaleGrid::Block::row  ? "row"
                                                           : "tensor");
  }
  if (op.b.packed) words.back() = op.b.packed->packing.name();
  for (const auto& [word, present] : {std::pair{"parts", !op.weight_parts.empty()},
                                      {"fast", op.fast_accum && op.a.scaled()},
                                      {"bias", op.bias.has_value()},
                                      {op.epilogue.gated ? "gated" : "epilogue", !op.epilogue.is_identity()},
                                      {"add", op.accumulate}}) {
    if (present) words.emplace_back(word);
  }
  return fmt::format("{} {}", fmt::join(words, " "), name_of(casts ? op.cast->recipe.format : op.out.dtype));
}

Launch gpu_launch(const Gemm& op, std::string file, const GemmTile& tile, bool casts, int spare_eights) {
  Launch launch = begin(op, std::move(file), tile.m(), tile.n(), casts);
  launch.label = label_of(op, casts) + ' ' + tile.name();
  // With groups this is an upper bound, and the kernel counts the tiles itself.
  launch.work = op.batches() * ceil_div(op.rows(), i64{tile.m()} * tile.cluster_m) *
                ceil_div(covered_rows(op, tile.n()), i64{tile.n()} * tile.cluster_n);
  launch.cluster = tile.cluster();
  launch.blocks_per_sm = tile.resident;
  launch.shared_bytes = tile.shared_bytes(op);
  // A short ring must not let more blocks crowd onto one SM.
  if (op.b.packed)
    launch.shared_bytes = std::max<int>(launch.shared_bytes, kSharedPerSm / (tile.resident + 1));
  launch.constant("kSharedBytes", launch.shared_bytes);
  launch.constant("kSwap", tile.swap);
  launch.constant("kSpareEights", spare_eights);
  launch.constant("kMmaTiles", tile.mma_tiles);
  launch.constant("kStages", tile.stages);
  launch.constant("kClusterM", tile.cluster_m);
  launch.constant("kClusterN", tile.cluster_n);
  launch.constant("kSplit", tile.split);
  launch.constant("kScaleSpanA", tile.scale_span(op, false));
  launch.constant("kScaleSpanB", tile.scale_span(op, true));
  return launch;
}

member::Mma instruction(const Gemm& op, const GemmTile& tile, int wgmma_columns = 0) {
  const DType tokens = op.a.codes.dtype, weights = op.a.scaled() ? op.b.codes.dtype : tokens;
  return {tile.swap ? weights : tokens, tile.swap ? tokens : weights, wgmma_columns, op.widens()};
}

Launch mma_launch(const Gemm& op, const GemmTile& tile) {
  Launch launch = gpu_launch(op, "gemm/cuda/gemm_mma.cuh", tile, false, 0);
  launch.threads = 128;
  launch.persistent = op.groups != Groups::none;
  launch.constant("kWidthA", op.a.codes.aligned_elements(op.dims));
  int width = 16;
  for (const Gemm::WeightPart& part : op.weights())
    width = std::min(width, part.b.codes.aligned_elements(op.dims));
  launch.constant("kWidthB", width);
  launch.constant("kGateBeforeUp", false);
  launch.constant("kHeldInput", 0);
  launch.add("mma", instruction(op, tile));
  return launch;
}

TensorMap tensor_map(Operand view, int box_rows, int box_columns) {
  if (view.stride(0) == 0) view.shape[0] = 1;  // The kernel then asks for batch 0.
  return {.view = view, .box = {1, box_rows, box_columns}};
}

// The elements of K in a box: the 128 bytes that one swizzle spans.
int strip_depth(const Operand& codes) { return Gemm::kDepth / size_of(codes.dtype); }

// Where gate and up are one matrix, one box takes eight rows of each in turn.
TensorMap weights_map(const Gemm& op, const Operand& codes, const GemmTile& tile) {
  const int box_rows = op.paired() ? tile.paired_box_rows() : tile.n();
  TensorMap map = tensor_map(codes, box_rows, strip_depth(codes));
  if (!op.epilogue.gated || op.paired()) return map;
  const Operand b = map.view;
  map.view.shape = {b.extent(0), ceil_div(op.n(), 16), 2, 8, op.k()};
  map.view.strides = {b.stride(0), b.stride(1) * 8, b.stride(1) * op.out.extent(2), b.stride(1), 1};
  map.box = {1, box_rows / 16, 2, 8, strip_depth(codes)};
  return map;
}

// One for each part of an operand, side by side, since the kernel indexes them from the first.
void add_maps(Launch& launch, std::string_view name, std::vector<TensorMap> maps) {
  for (int part = 0; TensorMap & map : maps) {
    map.name = part == 0 ? std::string(name) : fmt::format("{}{}", name, part);
    launch.maps.push_back(std::move(map));
    ++part;
  }
}

// TMA is slow at rows past the end. So an operand's last tile has a map with just its rows, unless it is
// always full or has no fixed place. It is full if the rows make whole runs of `tiles`. Says whether it added
// the maps.
bool add_edge_maps(const Gemm& op, Launch& launch, std::string_view name, std::vector<TensorMap> maps,
                   int tiles = 1) {
  const auto is_ragged = [&](const TensorMap& map) {
    return map.view.extent(1).known_divisor(op.dims) % (i64{map.box[1]} * tiles) != 0;
  };
  if (std::ranges::none_of(maps, is_ragged)) return false;
  for (TensorMap& map : maps) {
    map.box_rows = [whole = map.box_rows, most = map.box[1]](i64 rows) {
      return (rows - 1) % (whole ? whole(rows) : most) + 1;
    };
  }
  add_maps(launch, name, std::move(maps));
  return true;
}

// The map, with a box that loses the rows that the tile does.
TensorMap shrinking(TensorMap map, TileHeight height) {
  map.box_rows = [height, most = map.box[1]](i64 rows) { return most - (height.most - height.at(rows)); };
  return map;
}

void describe_maps(const Gemm& op, const GemmTile& tile, Launch& launch) {
  const TensorMap a_map =
      shrinking(tensor_map(op.a.codes, tile.m(), strip_depth(op.a.codes)), tile.height(op));
  std::vector<TensorMap> b_maps;
  for (const Gemm::WeightPart& part : op.weights()) b_maps.push_back(weights_map(op, part.b.codes, tile));
  if (!op.sources) add_maps(launch, "a_map", {a_map});
  if (!op.b.packed) add_maps(launch, "b_map", b_maps);
  const int sharing_rows = tile.spare_eights(op) > 0 ? tile.cluster_m : 1;
  launch.constant("kEdgeA",
                  op.groups != Groups::stacked && add_edge_maps(op, launch, "a_edge", {a_map}, sharing_rows));
  launch.constant("kEdgeB",
                  !op.epilogue.gated && !op.b.packed && add_edge_maps(op, launch, "b_edge", b_maps));
  if (tile.panels == 0) return;
  const TensorMap out_map = tensor_map(op.out, tile.panel_rows(), tile.panel_columns(op));
  add_maps(launch, "out_map", {out_map});
  if (tile.spare_eights(op) > 0) add_maps(launch, "out_last", {shrinking(out_map, tile.height(op))});
}

}  // namespace

Plan cpu_plan(const Gemm& op) { return with_cast(op, Target::cpu, cpu_launch(op), op.casts_itself(), false); }

Plan mma_plan(const Gemm& op, Target target, const GemmTile& tile) {
  return with_cast(op, target, mma_launch(op, tile), false, tile.m() < 64);
}

Plan wgmma_plan(const Gemm& op, const GemmTile& tile) {
  Launch launch = gpu_launch(op, "gemm/cuda/gemm_wgmma.cuh", tile, tile.casts(op), tile.spare_eights(op));
  // A group of K may have no steps, and only steps keep the scheduler from running too far ahead.
  launch.has_counter = tile.schedules_dynamically() && !op.k_ends;
  // Only a whole warpgroup can give up its registers.
  const bool fourth_warp =
      tile.moves_registers(op) || tile.gather_warps(op) == 2 || tile.weight_warps(op) == 2;
  const int other_warps = fourth_warp ? 4 : launch.has_counter ? 3 : 2;
  launch.threads = 128 * tile.consumers() + 32 * other_warps;
  launch.persistent = true;
  describe_maps(op, tile, launch);
  launch.constant("kGateBeforeUp", op.paired() && !tile.swap);
  launch.constant("kDynamicSchedule", launch.has_counter);
  launch.constant("kReadsAhead", tile.reads_ahead(op));
  launch.constant("kPairsSteps", tile.pairs_steps(op));
  launch.constant("kEarlyCounts", op.early_counts);
  launch.constant("kGatherWarps", tile.gather_warps(op));
  launch.constant("kWeightWarps", tile.weight_warps(op));
  launch.constant("kSharesRuns", tile.shares_runs(op));
  launch.constant("kTransposes", tile.transposes);
  launch.constant("kLeftBytes", tile.left_bytes(op));
  launch.constant("kHeldInput", tile.held_input(op));
  launch.constant("kHoldsEarly", tile.holds_early(op));
  launch.constant("kHoldsEights", tile.holds_eights(op));
  launch.constant("kPieces", tile.pieces);
  launch.constant("kPartialSets", tile.partials(op));
  launch.constant("kTeams", tile.teams);
  launch.constant("kTeamWarpgroups", tile.warpgroups);
  launch.constant("kTakesTurns", tile.takes_turns(op));
  launch.constant("kStaggerSteps", tile.stagger_steps(op));
  launch.constant("kMovedRegisters", tile.moves_registers(op) ? tile.registers_after_move() : 0);
  launch.constant("kKeptRegisters", tile.producer_registers_after_move());
  launch.constant("kPanels", tile.panels);
  launch.constant("kPanelWarps", tile.panel_warps());
  launch.constant("kPanelRows", tile.panel_rows());
  launch.constant("kPanelColumns", tile.panel_columns(op));
  launch.constant("kDeferStore", tile.defer);
  launch.constant("kPlannedSms", kPlannedSms);
  launch.constant("kWeightsMayStream", op.batches() == 1 || op.b.codes.stride(0) != 0);
  const member::Mma mma = instruction(op, tile, tile.right / tile.pieces);
  if (op.widens()) {
    launch.add("mma", mma);
  } else {
    launch.add("mma_group", member::MmaGroup{mma, op.fast_accum ? tile.mma_tiles : 1,
                                             4 * op.a.bytes() / op.parts(), tile.spare_eights(op)});
  }
  if (op.b.packed && op.a.scaled()) {  // See PackedProduct::partial.
    const int tokens = op.fast_accum ? std::gcd(tile.right, 32) : tile.right;
    launch.constant("kPartialTokens", tokens);
    if (tokens != tile.right) launch.add("narrow_mma", instruction(op, tile, tokens));
  }
  return with_cast(op, Target::sm_90a, std::move(launch), tile.casts(op), tile.m() < 128);
}

}  // namespace jit
