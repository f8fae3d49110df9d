#pragma once

#include <string_view>

#include "cache/store.hpp"

// The bytes of an entry, the same on disk, in a bundle and in Redis. docs/cache.md has the grammar.
namespace jit::cache {

// Bounds what a damaged length can make a reader allocate.
inline constexpr std::size_t kMaxEntryBytes = std::size_t{64} << 20;

bool is_key(std::string_view text);
void require_key(const std::string& text);  // Throws std::invalid_argument.

std::string encode_u32(std::size_t value);
std::uint32_t decode_u32(std::string_view bytes);

struct Record {
  std::string key;
  Entry entry;
};

std::string encode(const std::string& key, const Entry& entry);

// Nothing if the bytes are damaged or of another format; with `key`, also if they belong to another key.
std::optional<Record> decode(std::string_view bytes);
std::optional<Entry> decode(std::string_view bytes, const std::string& key);

}  // namespace jit::cache
