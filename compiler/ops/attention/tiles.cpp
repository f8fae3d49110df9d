#include "compiler/ops/attention/tiles.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/expression/length.hpp"

namespace jit {
namespace {

constexpr int kMostSharedBytes = 227 << 10;
constexpr int kSmallMembersBytes = 400;  // PartQueue, the other rings' barriers, and what alignment adds.
constexpr int kSpeculativeRows = 16, kMostDecodeRows = 32;
// For a warp's queries and sums. Sharing a head also halves the state to merge, so it begins early.
constexpr int kRegistersAlone = 64, kRegistersInTeam = 100;
constexpr int kLargestStage = 40 << 10;     // Or the ring would be too short.
constexpr int kDecodeRingBytes = 96 << 10;  // More in flight only delays the first stage.
constexpr int kMostPrefillStages = 6;

// Of a stage's TileNotes and its barriers.
int notes_bytes(const Attention& op, int heads, int tokens) {
  const auto by_token = [](const KvCache& cache) { return cache.scale_per == KvCache::ScalePer::token_head; };
  return 64 + (by_token(op.keys) || by_token(op.values) ? 8 * heads * tokens : 0);
}

std::optional<DecodeTile> decode_tile(const Attention& op, int rows, int heads) {
  const int value_steps = op.values.channels * op.code_bytes() / 32;
  for (int warps = 1; warps <= DecodeTile::kWarps && value_steps % warps == 0; warps *= 2) {
    // A warp's time for a tile is mostly latency, so two slices take little longer than one.
    for (const int slices : {2, 1}) {
      DecodeTile tile{rows, std::gcd(op.keys.heads, std::min(heads, DecodeTile::kWarps / warps)), warps,
                      slices};
      const int most_registers = warps == 1 ? kRegistersAlone : kRegistersInTeam;
      if (tile.registers(op) > most_registers || tile.stage_bytes(op) > kLargestStage) continue;
      // The values follow the keys, and their swizzle repeats every 1024 bytes.
      if (!op.latent && tile.heads * tile.tokens() * op.keys.channels * op.code_bytes() % 1024 != 0) continue;
      tile.stages = std::max(kDecodeRingBytes / tile.stage_bytes(op), 3);
      while (tile.stages >= 3 && tile.shared_bytes(op) > kMostSharedBytes) --tile.stages;
      if (tile.stages >= 3) return tile;
    }
  }
  return std::nullopt;
}

bool has_prefill_channels(const Attention& op) {
  const int values = op.values.channels;
  return op.keys.channels % 64 == 0 && values % (values > 256 ? 128 : 64) == 0 && values <= 512;
}

std::optional<PrefillTile> prefill_tile(const Attention& op) {
  const int values = op.values.channels;
  const bool widens = PrefillTile::widens(op);
  PrefillTile tile{.value_split = values > 256 ? 2 : 1};
  if (!has_prefill_channels(op)) return std::nullopt;
  // The code has a copy of it for each of a thread's logits.
  const bool has_long_expression = (op.score && is_long(*op.score)) || (op.mask && is_long(*op.mask));
  // Beside the sums of 256 channels, the registers hold the logits of 64 keys.
  for (tile.tokens = has_long_expression ? 32
                     : values <= 128     ? 128
                                         : 64;
       tile.tokens >= 32; tile.tokens /= 2) {
    tile.stages = op.latent ? 2 : 4;
    tile.code_stages = widens ? 2 : 1;
    if (tile.shared_bytes(op) > kMostSharedBytes) continue;
    int& grown = widens ? tile.code_stages : tile.stages;
    while (grown <= kMostPrefillStages && tile.shared_bytes(op) <= kMostSharedBytes) ++grown;
    --grown;
    tile.overlaps = tile.stages >= 3 && !has_long_expression;
    return tile;
  }
  return std::nullopt;
}

// Memory serves runs of 256 bytes at its full speed, and those of 128 a little slower. But more heads leave
// more state to merge, which with a large group costs more.
int usual_heads(const Attention& op) {
  const int run = op.group() <= 4 ? 256 : 128;
  return static_cast<int>(std::bit_floor<unsigned>(std::max(run / (op.keys.channels * op.code_bytes()), 1)));
}

}  // namespace

int DecodeTile::registers(const Attention& op) const {
  return sums(op) + eights() * op.keys.channels / (8 * channel_warps);
}

int DecodeTile::stage_bytes(const Attention& op) const { return heads * tokens() * op.key_bytes(); }

int DecodeTile::shared_bytes(const Attention& op) const {
  const int states = kWarps / channel_warps * rows * (op.values.channels + 4) * 4;
  const int team_sum = channel_warps > 1 ? 2 * kWarps * warp_slices * eights() * 512 : 0;
  const int queries = heads * (rows * (2 * op.keys.channels + 36) + 4);
  return stages * (stage_bytes(op) + notes_bytes(op, heads, tokens())) + states + team_sum + queries +
         kSmallMembersBytes;
}

int PrefillTile::shared_bytes(const Attention& op) const {
  const int codes = tokens * std::max(op.keys.channels, op.values.channels);
  const int team_sum = value_split > 1 ? 2 * 2 * 64 * tokens * 4 : 0;
  return stages * 2 * codes + (widens(op) ? code_stages * codes * op.code_bytes() : 0) +
         rows() * op.keys.channels * 2 + team_sum + (stages + code_stages) * notes_bytes(op, 1, tokens) +
         kSmallMembersBytes;
}

std::string AttentionTiles::name() const {
  std::vector<std::string> kernels;
  if (decode)
    kernels.push_back(fmt::format("decode {}x{} heads={}", decode->rows, decode->tokens(), decode->heads));
  if (prefill) kernels.push_back(fmt::format("prefill {}x{}", prefill->rows(), prefill->tokens));
  return fmt::format("{}", fmt::join(kernels, " + "));
}

// With q_starts there is room for a few speculative tokens.
int decode_rows(const Attention& op) {
  const int rows = op.q_starts ? std::max(kSpeculativeRows / op.group(), 1) * op.group() : op.group();
  return rows <= kMostDecodeRows && decode_tile(op, rows, usual_heads(op)) ? rows : 0;
}

std::vector<std::string> tile_obstacles(const Attention& op) {
  if (op.keys.data.rank() == 3) return {"TMA loads keys from pages, and the cache has none"};
  if (op.q.dtype == DType::f16 && op.keys.data.dtype == DType::bf16)
    return {"neither f16 nor bf16 holds both q and the cache; give them one dtype"};
  for (const KvCache* cache : {&op.keys, &op.values}) {
    const Operand& data = cache->data;
    const bool repeats = std::ranges::count(data.strides, Extent(0)) != 0;
    const bool has_gaps = cache->order != KvCache::Order::plain && data.stride(3) != cache->shuffle_width();
    if (repeats || has_gaps || data.aligned_elements(op.dims) * op.code_bytes() != 16)
      return {
          fmt::format("TMA cannot read {}: its heads must be contiguous and aligned to 16 bytes", data.name)};
    if (cache->channels * op.code_bytes() % 32 != 0)
      return {fmt::format("a head of {} channels is no multiple of 32 bytes", cache->channels)};
  }
  if ((!op.q_starts && decode_rows(op) != 0) || prefill_tile(op)) return {};
  return {fmt::format("heads of {} channels with values of {} {}the prefill kernel {}", op.keys.channels,
                      op.values.channels, op.q_starts ? "are slow, since " : "fit no decode tile, and ",
                      has_prefill_channels(op)
                          ? "lacks the shared memory for them"
                          : "takes multiples of 64, and values of 384, 512 or at most 256")};
}

std::vector<AttentionTiles> offered_tiles(const Attention& op, i64 most_tokens) {
  const int rows = decode_rows(op);
  const bool prefills = rows == 0 || (op.q_starts && most_tokens > rows / op.group());
  const auto prefill = prefills ? prefill_tile(op) : std::nullopt;
  if (rows == 0) return {{.prefill = prefill}};
  std::vector<AttentionTiles> offered;
  const int usual = usual_heads(op);
  // The heads of a tile decide the order of the sums.
  for (const int heads : op.batch_invariant ? std::vector{usual} : std::vector{usual, 1, 2}) {
    const auto decode = decode_tile(op, rows, heads);
    const auto same = [&](const AttentionTiles& other) { return other.decode->heads == decode->heads; };
    if (decode && std::ranges::none_of(offered, same)) offered.push_back({decode, prefill});
  }
  return offered;
}

}  // namespace jit
