#pragma once

#include <optional>
#include <vector>

#include "compiler/plan/plan.hpp"
#include "compiler/spec/reader.hpp"

namespace jit {

// The K or the V cache with its scales, as every op that writes or reads it sees it.
struct KvCache {
  enum class Order : std::uint8_t { plain, shuffled_k, shuffled_v };
  enum class ScalePer : std::uint8_t { tensor, head, token_head };

  // K, and then V if it is wanted.
  static std::vector<KvCache> read(SpecReader& spec, bool with_values, Access access);

  // The x of the shuffled layouts.
  int shuffle_width() const { return 16 / size_of(data.dtype); }
  // The most channels that one access can take, given alignment and order.
  int aligned_channels(std::span<const Dim> dims) const;
  // Adds what templates/kv/kv_cache.hpp needs.
  void describe(Launch& part) const;

  Operand data;
  Order order{};
  int block_size = 1;  // 1 if unpaged.
  int heads = 0;
  int channels = 0;
  i64 padding_slot = -1;
  std::optional<Operand> scale;  // Of an FP8 cache.
  ScalePer scale_per{};
};

// Which blocks of a cache hold each sequence, and how many tokens it has.
struct BlockTable {
  static BlockTable read(SpecReader& spec);

  const Extent& sequences() const { return blocks.extent(0); }
  // For a further list of `count` indices, which takes the table's dtype by default.
  OperandRule list_rule(const Extent& count) const;

  Operand blocks, lengths;
};

inline constexpr int kMostHeads = 1 << 16;
inline constexpr int kPack = 8;  // Elements that a thread moves at once; see templates/base/cuda/pack.cuh.

}  // namespace jit
