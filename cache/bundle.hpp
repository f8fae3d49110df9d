#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cache/entry.hpp"

// Many entries in one file. docs/cache.md has the grammar. Both functions return the number of entries.
namespace jit::cache {

// Writes the given entries, or else all intact ones; the same entries give the same bytes. Throws
// std::invalid_argument, and leaves `bundle` as it was, if it is some other file, if a given entry is absent
// or damaged, or if it would hold no entries but pinned ones. `extra` joins them, in place of any entry with
// its key.
std::size_t export_bundle(const std::filesystem::path& directory, const std::filesystem::path& bundle,
                          std::optional<std::vector<std::string>> keys = {},
                          const std::optional<Record>& extra = {});

// Throws std::invalid_argument, having stored nothing, unless the whole bundle is intact. Evicts nothing.
// `wanted` sees each entry before any is stored, and can leave it out.
std::size_t import_bundle(const std::filesystem::path& directory, const std::filesystem::path& bundle,
                          const std::function<bool(const Record&)>& wanted = {});

}  // namespace jit::cache
