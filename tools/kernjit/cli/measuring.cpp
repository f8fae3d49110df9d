#include "tools/kernjit/bench/commands.hpp"
#include "tools/kernjit/cli/flags.hpp"

namespace jit::tools {
namespace {

void add_bench(CLI::App& parent, int& status) {
  const auto [app, bench] =
      add_command<BenchCommand>(parent, status, "bench", "Time kernels beside their rivals on this GPU");
  app->add_option("--suite", bench->suites, "Suites by name, or all")->delimiter(',');
  app->add_option("--seed", bench->seed, "From which the sweeps draw their rows")->capture_default_str();
  GemmList& gemms = bench->gemms;
  for (const auto& [flag, values] : {std::pair{"-B,--B", &gemms.batches},
                                     {"-M,--M", &gemms.m},
                                     {"-N,--N", &gemms.n},
                                     {"-K,--K", &gemms.k}}) {
    app->add_option(flag, *values, "Extents of GEMMs to time, in every combination")
        ->delimiter(',')
        ->check(CLI::Range(1, 1 << 24));
  }
  app->add_option("--shapes", gemms.named_shapes, "A named set of GEMMs: llama");
  app->add_option("--recipe", gemms.recipes, "For those: rowwise, rowwise-precise, tensor, block, block-1d1d")
      ->delimiter(',');
  app->add_flag("--quantize", gemms.with_quantize, "Time the quantization of the activations with them");
  app->add_option("--json", bench->json, "Write the rows to this file");
  app->add_option("--csv", bench->csv, "Write the rows to this file");
  app->add_option("--chart", bench->chart, "Draw the ratios in this SVG file");
  app->add_flag("--manifest", bench->manifest, "Only print the specs, for `kernjit tune`");
}

void add_tune(CLI::App& parent, int& status) {
  const auto [app, tune] =
      add_command<TuneCommand>(parent, status, "tune", "Time the planner's best candidates on this GPU");
  app->add_option("files", tune->files, "Specs or manifests")->required();
  tune->out = "kernjit-tuning.json";
  app->add_option("--out", tune->out, "The tuning file; what it already holds is kept")
      ->capture_default_str();
  app->add_option("--candidates", tune->candidates, "For each variant")
      ->check(CLI::Range(1, 10'000))
      ->capture_default_str();
  app->add_flag("--verbose", tune->verbose, "Print every candidate's time");
}

void add_calibrate(CLI::App& parent, int& status) {
  const auto [app, calibrate] = add_command<CalibrateCommand>(
      parent, status, "calibrate", "In a checkout: time GEMM plans on this GPU, and fit the planner's costs");
  calibrate->timings = "tools/kernjit/calibrate/timings.json";
  calibrate->costs = "compiler/ops/gemm/costs.hpp";
  app->add_option("--timings", calibrate->timings, "Where the timings are kept")->capture_default_str();
  app->add_option("--costs", calibrate->costs, "The header whose numbers are rewritten")
      ->capture_default_str();
  app->add_option("--seed", calibrate->seed, "From which the products are drawn")->capture_default_str();
  app->add_flag("--refit", calibrate->refit, "Fit the kept timings again, with no GPU");
  app->add_flag("--missing", calibrate->missing, "Time only the products that the kept timings lack")
      ->excludes("--refit");
}

}  // namespace

void add_measuring_commands(CLI::App& app, int& status) {
  add_bench(app, status);
  add_tune(app, status);
  add_calibrate(app, status);
}

}  // namespace jit::tools
