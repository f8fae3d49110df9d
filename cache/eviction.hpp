#pragma once

#include <span>

#include "cache/file.hpp"
#include "cache/maintenance.hpp"

namespace jit::cache {

// Takes no lock: a reader that has opened an entry reads it to the end, and one that has not misses.
Collected evict(std::span<const File> folders, const Limits& limits);

// Accounts for `bytes` just written to a folder, and evicts if that takes it over `max_bytes`.
void charge(const File& folder, std::uint64_t bytes, std::uint64_t max_bytes);

}  // namespace jit::cache
