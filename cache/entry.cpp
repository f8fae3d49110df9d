#include "cache/entry.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <stdexcept>

namespace jit::cache {
namespace {

constexpr std::string_view kHeader{"KJITENTR\1\0\0\0", 12};  // Magic and format.
constexpr std::size_t kChecksumBytes = sizeof(XXH128_canonical_t);

std::string checksum(std::string_view bytes) {
  XXH128_canonical_t digest;
  XXH128_canonicalFromHash(&digest, XXH3_128bits(bytes.data(), bytes.size()));
  return {std::begin(digest.digest), std::end(digest.digest)};
}

}  // namespace

bool is_key(std::string_view text) {
  return text.size() >= 32 && text.size() <= 128 && text.find_first_not_of("0123456789abcdef") >= 32 &&
         text.find_first_not_of("0123456789abcdefghijklmnopqrstuvwxyz._", 32) == text.npos;
}

void require_key(const std::string& text) {
  if (is_key(text)) return;
  throw std::invalid_argument(fmt::format(
      "'{}' is no cache key: expected 32 hex digits and up to 96 of a-z, 0-9, '.' and '_'", text));
}

std::string encode_u32(std::size_t value) {
  std::string bytes;
  for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(value >> shift);
  return bytes;
}

std::uint32_t decode_u32(std::string_view bytes) {
  std::uint32_t value = 0;
  for (std::size_t i = 0; i < 4; ++i) value |= std::uint32_t{static_cast<unsigned char>(bytes[i])} << 8 * i;
  return value;
}

std::string encode(const std::string& key, const Entry& entry) {
  std::string bytes(kHeader);
  const auto add = [&](std::string_view field) { bytes.append(encode_u32(field.size())).append(field); };
  add(key);
  add(entry.payload);
  for (const auto& [name, value] : entry.notes) {
    add(name);
    add(value);
  }
  bytes += checksum(bytes);
  return bytes;
}

std::optional<Record> decode(std::string_view bytes) {
  if (bytes.size() < kHeader.size() + kChecksumBytes || !bytes.starts_with(kHeader)) return {};
  std::string_view rest = bytes.substr(0, bytes.size() - kChecksumBytes);
  if (!bytes.ends_with(checksum(rest))) return {};
  rest.remove_prefix(kHeader.size());

  const auto take = [&](std::string& field) {
    if (rest.size() < 4 || rest.size() - 4 < decode_u32(rest)) return false;
    field = rest.substr(4, decode_u32(rest));
    rest.remove_prefix(4 + field.size());
    return true;
  };
  Record record;
  // The key becomes a file name on import, and anyone can compute a checksum.
  if (!take(record.key) || !is_key(record.key) || !take(record.entry.payload)) return {};
  for (std::string name; !rest.empty();) {
    if (!take(name) || !take(record.entry.notes[name])) return {};
  }
  return record;
}

std::optional<Entry> decode(std::string_view bytes, const std::string& key) {
  std::optional<Record> record = decode(bytes);
  if (!record || record->key != key) return {};
  return std::move(record->entry);
}

}  // namespace jit::cache
