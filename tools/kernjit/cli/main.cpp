#include <cstdio>
#include <cstring>

#include <jit/version.h>

#include "tools/kernjit/cli/commands.hpp"
#include "tools/kernjit/cli/flags.hpp"

namespace jit::tools {
namespace {

constexpr const char* kTargetHelp = "cuda (this host's GPU), cpu, sm_89, sm_90a, sm_100 or sm_120";
constexpr const char* kJsonHelp = "Print JSON";

void add_run(CLI::App& parent, int& status) {
  const auto [app, run] = add_command<RunCommand>(parent, status, "run", "Run a spec on safetensors files");
  app->add_option("spec", run->spec)->required();
  app->add_option("--in", run->in, "Holds each input, dense, under its operand's name")->required();
  app->add_option("--out", run->out, "Gets each operand that the kernel writes")->required();
  app->add_option("--target", run->target, "cuda or cpu (default: the GPU if there is one)");
  app->add_option("--bind", run->binds, "OPERAND=TENSOR takes an operand from a tensor of another name")
      ->allow_extra_args(false);
}

void add_explain(CLI::App& parent, int& status) {
  const auto [app, explain] = add_command<ExplainCommand>(parent, status, "explain",
                                                          "Show a spec's canonical form, operands and plans");
  app->add_option("spec", explain->spec)->required();
  app->add_option("--target", explain->target, kTargetHelp);
  app->add_flag("--source", explain->source, "Print the generated code");
  app->add_flag("--json", explain->json, kJsonHelp);
}

void add_precompile(CLI::App& parent, int& status) {
  const auto [app, precompile] =
      add_command<PrecompileCommand>(parent, status, "precompile", "Compile every variant into the cache");
  app->add_option("files", precompile->files, "Specs or manifests")->required();
  app->add_option("--target", precompile->targets, kTargetHelp)->allow_extra_args(false)->delimiter(',');
  app->add_option("-j,--jobs", precompile->jobs, "Threads (default: all cores)")->check(CLI::Range(1, 1024));
  app->add_option("--shard", precompile->shard, "I/N compiles only part I of N, counted from 0");
  app->add_flag("--json", precompile->json, kJsonHelp);
}

void add_warmup(CLI::App& parent, int& status) {
  const auto [app, warmup] =
      add_command<WarmupCommand>(parent, status, "warmup", "Load every variant on this host's device");
  app->add_option("files", warmup->files, "Specs or manifests")->required();
  app->add_option("--target", warmup->target, "cuda (the default) or cpu");
  app->add_option("-j,--jobs", warmup->jobs, "Threads (default: all cores)")->check(CLI::Range(1, 1024));
  app->add_flag("--json", warmup->json, kJsonHelp);
}

// For the commands that plan no kernel.
template <class Command>
auto add_untuned(CLI::App& parent, int& status, const std::string& name, const std::string& description) {
  const auto added = add_command<Command>(parent, status, name, description);
  added.first->remove_option(added.first->get_option("--tuning"));
  return added;
}

void add_manifest(CLI::App& parent, int& status) {
  const auto [app, manifest] =
      add_untuned<ManifestCommand>(parent, status, "manifest", "Print the manifest of a Hugging Face model");
  Serving& serving = manifest->serving;
  const CLI::Range count(1, 1 << 24);
  app->add_option("config", manifest->config, "The model's config.json")->required();
  app->add_option("--tp", serving.ranks, "Tensor-parallel ranks (default: 1)")->check(count);
  app->add_flag("--expert-parallel", serving.expert_parallel, "Give each rank whole experts");
  app->add_flag("--fused-moe", serving.fused_moe, "List route and moe in place of the experts' GEMMs");
  app->add_flag("--fused-layers", serving.fused_layers,
                "Fuse norms into quantize, and gated activations into the GEMM");
  app->add_flag("--constant-weights", serving.constant_weights, "Set that key in every GEMM");
  app->add_flag("--fast-accum", serving.fast_accum, "Set that key in every GEMM");
  app->add_option("--recipe", serving.recipe,
                  "rowwise, block, tensor or a quantize preset (default: from quantization_config)");
  app->add_option("--max-tokens", serving.max_tokens, "In one batch (default: 16384)")->check(count);
  app->add_option("--dtype", serving.dtype, "Of activations: bf16 or f16 (default: from the config)");
  app->add_option("--kv-dtype", serving.kv_dtype, "e4m3 (the default), e5m2, bf16 or f16");
  app->add_option("--kv-layout", serving.kv_layout, "kv_first (the default), blocks_first, packed or hnd");
  app->add_option("--kv-scale-rule", serving.kv_scale_rule, "reciprocal (the default) or divisor");
  app->add_option("--kv-block", serving.kv_block, "Tokens in a block (default: 16, or 64 for MLA)")
      ->check(count);
}

template <class Command>
auto add_cache_command(CLI::App& cache, int& status, const std::string& name,
                       const std::string& description) {
  const auto added = add_untuned<Command>(cache, status, name, description);
  added.first->add_flag("--json", added.second->json, kJsonHelp);
  return added;
}

void add_cache(CLI::App& parent, int& status) {
  CLI::App& cache = *parent.add_subcommand("cache", "Look after the cache in KERNJIT_CACHE_DIR");
  cache.require_subcommand(0, 1);  // Were one required, a mistyped one would be reported as missing.
  cache.callback([&cache] {
    if (cache.get_subcommands().empty()) throw CLI::RequiredError("A command after \"cache\"");
  });
  add_cache_command<CacheListCommand>(cache, status, "list", "Show each entry");
  add_cache_command<CacheStatsCommand>(cache, status, "stats", "Show the cache's place and size");
  add_cache_command<CacheVerifyCommand>(cache, status, "verify", "Check each entry; fail if any is damaged");

  const auto [gc_app, gc] =
      add_cache_command<CacheGcCommand>(cache, status, "gc", "Remove the least recently used entries");
  gc_app->add_option("--max-size", gc->max_size, "Such as 500MB or 2GiB (default: the size cap)");
  gc_app->add_option("--max-age", gc->max_age, "Since last use, such as 12h or 30d");

  const auto [export_app, exporter] =
      add_command<CacheExportCommand>(cache, status, "export", "Write all entries to one bundle");
  export_app->add_flag("--json", exporter->json, kJsonHelp);
  export_app->add_option("bundle", exporter->bundle)->required();

  const auto [import_app, importer] =
      add_cache_command<CacheImportCommand>(cache, status, "import", "Check bundles and store their entries");
  import_app->add_option("bundles", importer->bundles)->required();
}

void add_doctor(CLI::App& parent, int& status) {
  const auto [app, doctor] =
      add_command<DoctorCommand>(parent, status, "doctor", "Say what this host has and lacks");
  app->add_flag("--json", doctor->json, kJsonHelp);
}

int run_program(int argc, char** argv) {
  CLI::App app("Generates, compiles and caches FP8 kernels from JSON specs.", "kernjit");
  app.set_version_flag("--version", KERNJIT_VERSION);
  app.require_subcommand(0, 1);
  int status = 0;
  for (const auto add : {add_run, add_explain, add_manifest, add_precompile, add_warmup, add_cache,
                         add_doctor, add_measuring_commands})
    add(app, status);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInput;
  }
  return status;
}

// Output is buffered, so a full disk or a closed pipe may show only here. std::cout writes through stdout.
int after_flushing(int status) {
  errno = 0;
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
  std::fprintf(stderr, "kernjit: cannot write to standard output: %s\n",
               std::strerror(errno != 0 ? errno : EIO));
  return status != 0 ? status : kFailed;
}

}  // namespace
}  // namespace jit::tools

int main(int argc, char** argv) {
  try {
    return jit::tools::after_flushing(jit::tools::run_program(argc, argv));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kernjit: %s\n", error.what());
    return dynamic_cast<const jit::InputError*>(&error) != nullptr ? jit::tools::kBadInput
                                                                   : jit::tools::kFailed;
  }
}
