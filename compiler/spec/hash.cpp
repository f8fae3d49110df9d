#include "compiler/spec/hash.hpp"

#include <fmt/format.h>
#include <xxhash.h>

namespace jit {

std::string hash_of(const std::vector<std::string_view>& fields) {
  std::string joined;
  for (const std::string_view field : fields) joined.append(std::to_string(field.size()) + ':').append(field);
  const XXH128_hash_t hash = XXH3_128bits(joined.data(), joined.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace jit
