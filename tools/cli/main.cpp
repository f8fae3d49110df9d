#include "tools/cli/commands.hpp"
#include "tools/cli/flags.hpp"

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
  app->add_flag("--json", precompile->json, kJsonHelp);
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
  for (const auto add : {add_run, add_explain, add_precompile, add_doctor, add_measuring_commands})
    add(app, status);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError("A command");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadInput;
  }
  return status;
}

}  // namespace
}  // namespace jit::tools

int main(int argc, char** argv) {
  try {
    return jit::tools::run_program(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kernjit: %s\n", error.what());
    return dynamic_cast<const jit::InputError*>(&error) != nullptr ? jit::tools::kBadInput
                                                                   : jit::tools::kFailed;
  }
}
