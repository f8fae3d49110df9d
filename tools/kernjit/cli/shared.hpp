#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <jit/runtime.hpp>

namespace jit::tools {

// `asked`, if it is not empty. Else this host's GPU or, with a note on stderr, `without_gpu`.
std::string choose_target(const std::string& asked, const std::string& without_gpu);

// A file that cannot be read at all is one more of the manifest's errors.
Manifest read_manifests(const std::vector<std::filesystem::path>& files);

// Prints a batch's errors on stderr and its counts on stdout, with `more` after them. Returns the exit
// status.
int conclude(const BatchReport& report, bool bad_input, bool json, std::string_view more = "");

// Shows a count on stderr if that is a terminal.
std::function<void(size_t, size_t)> progress_line(std::string activity);

}  // namespace jit::tools
