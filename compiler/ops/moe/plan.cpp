#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "compiler/ops/moe/moe.hpp"

namespace jit {
namespace {

constexpr int kPack = 8;
constexpr size_t kTilesToTune = 12;        // Of each GEMM.
constexpr std::string_view kThen = " + ";  // Between their names.

// What templates/moe/moe.hpp needs.
Launch begin(const Moe& op, std::string_view kernel, Target target) {
  Launch launch{.file = template_file("moe", kernel, target)};
  launch.constant("kExperts", op.experts());
  launch.constant("kTopK", op.top_k());
  launch.constant("kHasMap", op.expert_map.has_value());
  launch.view("ids", op.ids);
  if (op.expert_map) launch.view("expert_map", *op.expert_map);
  launch.view("counts", op.counts);
  launch.view("places", op.places);
  return launch;
}

Launch dispatch_launch(const Moe& op, Target target) {
  Launch launch = begin(op, "moe_dispatch", target);
  const i64 packs = ceil_div(op.x.extent(1).constant().value(), kPack);
  launch.work = op.rows();
  if (target != Target::cpu) {
    launch.threads = std::clamp(static_cast<int>(std::bit_ceil<size_t>(packs)) / 2, 256, 512);
    launch.work = ceil_div(op.rows() * 129, 128);  // The further ones sort.
  }
  launch.constant("kQuantizes", op.cast.has_value());
  launch.constant("kLoadWidth", op.x.vector_width(op.dims));
  launch.view("sources", op.sources);
  launch.view("x", op.x);
  launch.view("q", op.tokens);
  if (!op.cast) {
    launch.constant("kPerTensor", false);
    return launch;
  }
  const ScaleGrid& grid = op.cast->recipe.grid;
  op.cast->describe_scaling(launch);
  launch.constant("kPartials", 0);
  launch.constant("kTranspose", false);
  launch.constant("kRun", grid.block == ScaleGrid::Block::tile ? grid.cols : 0);
  launch.constant("kHeld", ceil_div(packs, launch.threads));
  launch.view("scale", grid.view(op.cast->outputs[0].scale, 2));
  return launch;
}

Launch combine_launch(const Moe& op, Target target) {
  Launch launch = begin(op, "moe_combine", target);
  launch.work = op.rows();
  if (target != Target::cpu) {
    launch.threads = 128;
    launch.work = launch.work * ceil_div(op.x.extent(1), launch.threads * kPack);
  }
  Operand y = op.down.out;
  y.shape.erase(y.shape.begin());
  y.strides.erase(y.strides.begin());
  launch.type("Out", op.out.dtype);
  launch.constant("kLoadWidth", y.vector_width(op.dims));
  launch.constant("kStoreWidth", op.out.vector_width(op.dims));
  launch.view("y", y);
  launch.view("weights", op.weights);
  launch.view("out", op.out);
  return launch;
}

Plan build(const Moe& op, Target target, const Candidate& up, const Candidate& down) {
  Plan plan;
  const auto append = [&](const Plan& part) {
    std::ranges::copy(part.launches, std::back_inserter(plan.launches));
    std::ranges::copy(part.slow_because, std::back_inserter(plan.slow_because));
  };
  if (op.scan) append(op.scan->candidates(target, {}).at(0).build());
  plan.launches.push_back(dispatch_launch(op, target));
  append(up.build());
  append(down.build());
  plan.launches.push_back(combine_launch(op, target));
  return plan;
}

Candidate paired(const Moe& op, Target target, const Candidate& up, const Candidate& down) {
  return {fmt::format("{}{}{}", up.name, kThen, down.name), up.cost + down.cost,
          [=, &op] { return build(op, target, up, down); }};
}

// The GEMMs' rows: the choices that fall on this rank's experts.
RowRange routed_rows(const Moe& op, RowRange tokens) {
  const i64 routed = std::max<i64>(tokens.typical(), 1) * op.top_k();
  const i64 everywhere = op.expert_map ? op.expert_map->extent(0).constant().value_or(0) : 0;
  const i64 here = ceil_div(routed * op.experts(), std::max(everywhere, op.experts()));
  return {here, here};
}

std::vector<Candidate> best_tiles(const Gemm& gemm, Target target, RowRange rows) {
  std::vector<Candidate> tiles = gemm.candidates(target, rows, true);  // The sort has no fixed order.
  std::ranges::stable_sort(tiles, {}, &Candidate::cost);
  tiles.resize(std::min(tiles.size(), kTilesToTune));
  return tiles;
}

}  // namespace

std::vector<i64> Moe::row_limits(Target target) const {
  if (target == Target::cpu) return {};
  return {1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192};
}

// The two GEMMs hardly affect each other, so each one's tiles are offered beside the other's best.
std::vector<Candidate> Moe::candidates(Target target, RowRange rows) const {
  const std::vector<Candidate> ups = best_tiles(up, target, routed_rows(*this, rows)),
                               downs = best_tiles(down, target, routed_rows(*this, rows));
  std::vector<Candidate> result;
  result.reserve(ups.size() + downs.size());
  for (const Candidate& first : ups) result.push_back(paired(*this, target, first, downs[0]));
  for (const Candidate& second : std::span(downs).subspan(1))
    result.push_back(paired(*this, target, ups[0], second));
  return result;
}

// Any pair of legal tiles: those on offer change with their costs.
std::optional<Candidate> Moe::candidate_named(Target target, RowRange rows, std::string_view name) const {
  const size_t seam = name.find(kThen);
  if (seam == std::string_view::npos) return std::nullopt;
  const RowRange routed = routed_rows(*this, rows);
  const auto first = up.candidate_named(target, routed, name.substr(0, seam), true);
  const auto second = down.candidate_named(target, routed, name.substr(seam + kThen.size()), true);
  if (!first || !second) return std::nullopt;
  return paired(*this, target, *first, *second);
}

Workspace Moe::workspace(Target target) const {
  Workspace space = up.workspace(target);
  space.temporaries.insert(space.temporaries.begin(), temporaries.begin(), temporaries.end());
  return space;
}

}  // namespace jit
