#pragma once

#include <memory>
#include <string>
#include <utility>

#include <CLI/CLI.hpp>
#include <jit/runtime.hpp>

namespace jit::tools {

// Adds a subcommand, and returns it with the struct that its flags fill. It sets `status` when it has run.
template <class Command>
std::pair<CLI::App*, Command*> add_command(CLI::App& parent, int& status, const std::string& name,
                                           const std::string& description) {
  const auto command = std::make_shared<Command>();
  const auto options = std::make_shared<Options>(Options::from_environment());
  CLI::App* app = parent.add_subcommand(name, description);
  app->add_option("--tuning", options->tuning, "A file from `kernjit tune` (default: KERNJIT_TUNING)");
  app->callback([command, options, &status] { status = (*command)(*options); });
  return {app, command.get()};
}

void add_measuring_commands(CLI::App& app, int& status);

}  // namespace jit::tools
