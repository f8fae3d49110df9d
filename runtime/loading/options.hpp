#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace jit {

// Empty if the environment names none.
std::filesystem::path default_cache_dir();

// As in 4096, 500MB, 1.5GiB or Kubernetes' 2Gi. `what` names the setting in an InputError.
std::uint64_t parse_size(std::string_view what, const std::string& text);

}  // namespace jit
