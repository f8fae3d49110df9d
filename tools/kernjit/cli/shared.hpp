#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <jit/runtime.hpp>

namespace jit::tools {

// `asked`, if it is not empty. Else this host's GPU or, with a note on stderr, `without_gpu`.
std::string choose_target(const std::string& asked, const std::string& without_gpu);

// A file that cannot be read at all is one more of the manifest's errors.
Manifest read_manifests(const std::vector<std::filesystem::path>& files);

struct WarmupSeconds {
  double context = 0, warmup = 0;
};

// Prints a batch's errors on stderr, and its counts and times on stdout. Returns the exit status.
int conclude(const BatchReport& report, bool bad_input, bool json, std::optional<WarmupSeconds> seconds = {});

// Shows a count on stderr if that is a terminal.
std::function<void(size_t, size_t)> progress_line(std::string activity);

}  // namespace jit::tools
