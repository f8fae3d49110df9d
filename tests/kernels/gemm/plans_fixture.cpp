#include "tests/kernels/gemm/plans_fixture.hpp"

#include <algorithm>
#include <random>

#include "compiler/plan/planner.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/support/program.hpp"

namespace jit::test {
namespace {

std::vector<GemmTile> legal_tiles(const Spec& spec) {
  const auto& op = dynamic_cast<const Gemm&>(*spec.parsed().op);
  std::vector<GemmTile> tiles;
  for (const GemmTile& shape : wgmma_shapes(op)) {
    for (const GemmTile& tile : in_clusters(op, shape))
      std::ranges::copy(completions(op, tile), std::back_inserter(tiles));
  }
  return tiles;
}

}  // namespace

Target GemmPlansFixture::target() { return resolve_target(GetParam()); }

std::set<std::string> GemmPlansFixture::plans_with(const Spec& spec, const Features& features) {
  std::vector<GemmTile> tiles = legal_tiles(spec);
  std::seed_seq seed(spec.hash().begin(), spec.hash().end());
  std::mt19937 generator(seed);
  std::set<std::string> plans;
  for (const Feature& feature : features) {
    std::ranges::shuffle(tiles, generator);
    const auto found = std::ranges::find_if(tiles, feature);
    if (found != tiles.end()) plans.insert("wgmma " + found->name());
  }
  EXPECT_GT(2 * plans.size(), features.size()) << spec.canonical();
  return target() == Target::sm_90a
             ? plans
             : std::set{chosen_candidate(spec, target(), variants_of(spec, target()).at(0)).name};
}

Runtime GemmPlansFixture::runtime_with(const Spec& spec, const std::string& plan) {
  Tuning tuning;
  for (const RowRange rows : variants_of(spec, target())) tuning.choose(spec, target(), rows, plan);
  EXPECT_EQ(chosen_candidate(spec, target(), variants_of(spec, target()).at(0), tuning).name, plan);
  const Scratch folder;
  write_file(folder / "tuning.json", tuning.json());
  return Runtime({.target = GetParam(), .tuning = folder / "tuning.json"});
}

}  // namespace jit::test
