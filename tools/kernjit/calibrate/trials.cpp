#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "compiler/ops/gemm/cost.hpp"
#include "compiler/plan/planner.hpp"
#include "runtime/launch/binding.hpp"
#include "runtime/launch/driver.hpp"
#include "tools/kernjit/bench/contest.hpp"
#include "tools/kernjit/calibrate/calibration.hpp"
#include "tools/kernjit/run/run.hpp"

namespace jit::tools {
namespace {

constexpr size_t kPlansOfLongProduct = 5;  // Each runs sustained.
constexpr double kLongestFlops = 1e12;
constexpr double kRepeatPenalty = 1.05;  // For each plan of the same family that is entered already.
constexpr double kCompiledDiscount = 0.94;

struct Trials {
  std::vector<Product> products;
  size_t plans;
};

std::vector<Trials> draw_trials(std::uint64_t seed) {
  LayerDraw draw(seed);
  std::vector<Trials> trials;
  for (const char* recipe : {"rowwise", "block"}) {
    trials.push_back({draw.products({recipe}, 36, 1, 64), 20});
    trials.push_back({draw.products({recipe}, 130, 64, 2048), 24});
    trials.push_back({draw.products({recipe}, 16, 2048, 16384), 16});
    trials.push_back({draw.products({.recipe = recipe, .constant_weights = true}, 18, 4, 200), 16});
  }
  trials.push_back({draw.products({.recipe = "block", .plain_scales = true}, 16, 64, 2048), 12});
  trials.push_back({draw.products({"rowwise-precise"}, 40, 16, 3000), 16});
  trials.push_back({draw.products({.recipe = "block-1d1d", .weight_gradient = true}, 12, 512, 4096), 14});
  for (const char* epilogue : {"residual", "two inputs", "swiglu", "swiglu to fp8", "gate and up"}) {
    const bool casts = epilogue == std::string_view("swiglu to fp8");
    for (const char* recipe : {"rowwise", "block"}) {
      trials.push_back(
          {draw.products({.recipe = recipe, .epilogue = epilogue}, casts ? 12 : 5, 2, 2048), 10});
      for (Product& product : trials.back().products) product.n = round_up(product.n, 256);
    }
  }

  Trials& batched =
      trials.emplace_back(draw.products({.recipe = "tensor", .constant_weights = true}, 24, 1, 2048), 12);
  for (i64 i = 0; Product & product : batched.products) {  // Heads of attention.
    product.batches = 16 << i / 2 % 4;
    product.n = i % 2 == 0 ? 512 : 128;
    product.k = i++ % 2 == 0 ? 128 : 512;
  }
  Trials& experts = trials.emplace_back(
      draw.products({.recipe = "block", .batches = 24, .stacked = true}, 24, 96, 12288), 14);
  for (Product& product : experts.products)
    product.n = std::min<i64>(product.n, 3072), product.k = std::min<i64>(product.k, 3072);

  // Each way of widening, with and without promotion, and blocks of 32. These compile for each product, so
  // they are few.
  const auto add_format = [&](const char* recipe, const char* format, bool wide_tokens) {
    const Product kind{.recipe = recipe, .format = format, .wide_tokens = wide_tokens};
    trials.push_back({draw.products(kind, 6, 3, 96), 12});
    std::erase_if(trials.emplace_back(draw.products(kind, 10, 96, 1536), 14).products,
                  [](const Product& product) { return GemmProblem::is_long(product.flops()); });
  };
  add_format("rowwise", "mxfp4", false);
  add_format("block", "mxfp4", false);
  add_format("rowwise-precise", "int4", false);
  for (const char* format : {"nvfp4", "int4-zeros", "mxfp8"}) add_format("rowwise-precise", format, true);
  add_format("block", "32x32", false);
  return trials;
}

auto family_of(const GemmTile& t) {
  return std::tuple(t.swap, t.mma_tiles, t.warpgroups, t.teams, t.pieces, t.cluster_m, t.cluster_n, t.split,
                    t.resident);
}

// Costs that are wrong must not hide a good family, and compiles take most of a calibration's time.
std::vector<std::string> pick_plans(const Gemm& op, const GemmProblem& problem, size_t count,
                                    std::set<std::string>& compiled) {
  std::vector<std::pair<double, GemmTile>> scored;
  for (const GemmTile& tile : offered_tiles(op)) {
    if (!suits(tile, problem)) continue;
    scored.emplace_back(TileModel(op, tile).microseconds(problem), tile);
    if (compiled.contains(tile.name())) scored.back().first *= kCompiledDiscount;
  }
  std::vector<std::string> names;
  while (names.size() < count && !scored.empty()) {
    const auto best = std::ranges::min_element(scored, {}, &std::pair<double, GemmTile>::first);
    const GemmTile tile = best->second;
    scored.erase(best);
    names.push_back("wgmma " + *compiled.insert(tile.name()).first);
    for (auto& [score, other] : scored) {
      if (family_of(other) == family_of(tile)) score *= kRepeatPenalty;
    }
  }
  return names;
}

}  // namespace

Timings time_products(const Options& options, std::uint64_t seed, const Timings& known) {
  Loader loader(options);
  if (loader.target() != Target::sm_90a)
    throw InputError("the costs are those of wgmma plans, which need an sm_90a GPU");
  Timings timings;
  std::vector<Contest> contests;
  std::map<std::string, std::set<std::string>> compiled;  // By kind.
  for (const auto& [products, plans] : draw_trials(seed)) {
    for (const Product& product : products) {
      if (product.flops() > kLongestFlops ||
          std::ranges::count(known.products, product, &TimedProduct::product))
        continue;
      const Spec exact = product.spec();
      const auto& op = dynamic_cast<const Gemm&>(*exact.parsed().op);
      const GemmProblem problem(op, product.m);
      const Spec kind = product.spec_of_kind();
      Contest& contest = contests.emplace_back(
          Contest{kind, with_named_strides(kind, product.dims_of_kind()), {}, problem.is_long()});
      for (const std::string& name :
           pick_plans(op, problem, contest.sustained ? kPlansOfLongProduct : plans, compiled[kind.hash()]))
        contest.entrants.push_back({kind.parsed().op->candidate_named(loader.target(), {}, name).value()});
      timings.products.push_back({product});
    }
  }
  size_t binaries = 0;
  for (const auto& [kind, names] : compiled) binaries += names.size();
  fmt::print(stderr, "{} products, {} of them sustained, with {} binaries\n", contests.size(),
             std::ranges::count(contests, true, &Contest::sustained), binaries);
  load_entrants(options, loader, contests);

  Gpu gpu;
  timings.device = cuda::device_name(cuda::current_device());
  const double copy_speed = std::round(copy_tb_per_s(gpu) * 100) / 100;
  for (const bool sustained : {false, true}) {  // The others would inherit a low clock.
    for (size_t i = 0; i < contests.size(); ++i) {
      if (contests[i].sustained != sustained) continue;
      time_entrants(gpu, contests[i]);
      auto& [product, times, speed] = timings.products[i];
      speed = copy_speed;
      for (const Entrant& entrant : contests[i].entrants) {
        const std::string& name = entrant.candidate.name;
        if (entrant.us() != 0) times[name] = std::round(entrant.us() * 100) / 100;
        if (!entrant.failure.empty())
          timings.failures.push_back(
              fmt::format("{}: {}: {}", Spec(product.spec()).canonical(), name, entrant.failure));
      }
    }
  }
  return timings;
}

}  // namespace jit::tools
