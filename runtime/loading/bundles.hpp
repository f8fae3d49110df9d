#pragma once

#include <filesystem>

#include <jit/options.hpp>

#include "compiler/plan/tuning.hpp"

// Bundles of kernels, with the tuning that leads to them: another plan would be another key, and a miss.
namespace jit {

// These return the number of entries, and throw as cache/bundle.hpp says. `tuning` can be empty.
size_t export_kernels(const std::filesystem::path& directory, const std::filesystem::path& bundle,
                      const std::filesystem::path& tuning);
size_t import_kernels(const std::filesystem::path& directory, const std::filesystem::path& bundle);

// The file that the options name, or else what was imported into their cache and layers.
Tuning tuning_for(const Options& options);

}  // namespace jit
