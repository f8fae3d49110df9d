#include "compiler/ops/attention/tiles.hpp"

#include <algorithm>
#include <bit>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit {
namespace {

constexpr int kMostSharedBytes = 227 << 10;
constexpr int kQueueBytes = 192;  // Of PartQueue, and what alignment adds.
constexpr int kMostDecodeRows = 32;
constexpr int kDecodeRegisters = 100;       // For a warp's queries and sums.
constexpr int kLargestStage = 40 << 10;     // Or the ring would be too short.
constexpr int kDecodeRingBytes = 96 << 10;  // More in flight gains nothing.

int code_bytes(const Attention& op) { return size_of(op.keys.data.dtype); }

// Of a stage's TileNotes and its barriers.
int notes_bytes(const Attention& op, int heads, int tokens) {
  const auto by_token = [](const KvCache& cache) { return cache.scale_per == KvCache::ScalePer::token_head; };
  return 48 + (by_token(op.keys) || by_token(op.values) ? 8 * heads * tokens : 0);
}

std::optional<DecodeTile> decode_tile(const Attention& op, int rows, int heads) {
  const int keys = op.keys.channels, values = op.values.channels;
  for (int warps = 1; warps <= DecodeTile::kWarps && values * code_bytes(op) % (32 * warps) == 0;
       warps *= 2) {
    DecodeTile tile{rows, std::min(heads, DecodeTile::kWarps / warps), warps};
    while (op.keys.heads % tile.heads != 0) tile.heads /= 2;
    const bool fits = ceil_div(rows, 8) * (values / 4 + keys / 8) <= i64{kDecodeRegisters} * warps;
    if (!fits || tile.stage_bytes(op) > kLargestStage) continue;
    tile.stages = std::max(kDecodeRingBytes >> 10 * 1024 / tile.stage_bytes(op), 3);
    while (tile.shared_bytes(op) > kMostSharedBytes) --tile.stages;
    if (tile.stages >= 3) return tile;
  }
  return std::nullopt;
}

std::optional<PrefillTile> prefill_tile(const Attention& op) {
  const int values = op.values.channels;
  PrefillTile tile{.value_split = values > 256 ? 2 : 1, .overlaps = !op.latent};
  if (op.keys.channels % 64 != 0 || values % (64 * tile.value_split) != 0 || values > 512)
    return std::nullopt;
  const bool widens = PrefillTile::widens(op);
  const int fewest_stages = op.latent ? 2 : 4;
  // Beside the sums of 256 channels, the registers hold the logits of 64 keys.
  for (tile.tokens = values <= 128 ? 128 : 64; tile.tokens >= 32; tile.tokens /= 2) {
    tile.stages = fewest_stages;
    tile.code_stages = widens ? 2 : 1;
    if (tile.shared_bytes(op) > kMostSharedBytes) continue;
    int& grown = widens ? tile.code_stages : tile.stages;
    while (grown <= 6 && tile.shared_bytes(op) <= kMostSharedBytes) ++grown;
    --grown;
    return tile;
  }
  return std::nullopt;
}

}  // namespace

int DecodeTile::stage_bytes(const Attention& op) const {
  const int slices = tokens() / kSliceKeys;
  const int value_bytes = op.latent ? 0 : heads * kSliceKeys * op.values.channels * code_bytes(op);
  return heads * tokens() * op.keys.channels * code_bytes(op) + slices * std::max(value_bytes, 1024);
}

int DecodeTile::shared_bytes(const Attention& op) const {
  const int states = kWarps / channel_warps * rows * (op.values.channels + 4) * 4;
  const int products = 32 * static_cast<int>(ceil_div(rows, 8)) * (channel_warps > 1 ? 32 * kWarps : 1);
  const int queries = heads * (rows * (2 * op.keys.channels + 36) + 4) + 32;
  return stages * (stage_bytes(op) + notes_bytes(op, heads, tokens())) + states + products + queries +
         kQueueBytes;
}

int PrefillTile::shared_bytes(const Attention& op) const {
  const int codes = tokens * std::max(op.keys.channels, op.values.channels);
  return stages * 2 * codes + code_stages * (widens(op) ? codes * code_bytes(op) : 16) +
         rows() * op.keys.channels * 2 + (stages + code_stages) * notes_bytes(op, 1, tokens) + kQueueBytes;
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
  const int rows = op.q_starts ? std::max(16 / op.group(), 1) * op.group() : op.group();
  return rows <= kMostDecodeRows && decode_tile(op, rows, 1) ? rows : 0;
}

std::vector<std::string> tile_obstacles(const Attention& op) {
  if (op.keys.data.rank() == 3) return {"TMA loads keys from pages, and the cache has none"};
  if (op.q.dtype == DType::f16 && op.keys.data.dtype == DType::bf16)
    return {"neither f16 nor bf16 holds both q and the cache; give them one dtype"};
  for (const KvCache* cache : {&op.keys, &op.values}) {
    const Operand& data = cache->data;
    const bool repeats = std::ranges::count(data.strides, Extent(0)) != 0;
    const bool has_gaps = cache->order != KvCache::Order::plain && data.stride(3) != cache->shuffle_width();
    if (repeats || has_gaps || data.aligned_elements(op.dims) * code_bytes(op) != 16)
      return {
          fmt::format("TMA cannot read {}: its heads must be contiguous and aligned to 16 bytes", data.name)};
    if (cache->channels * code_bytes(op) % 32 != 0)
      return {fmt::format("a head of {} channels is no multiple of 32 bytes", cache->channels)};
  }
  if ((op.q_starts || decode_rows(op) == 0) && !prefill_tile(op)) {
    return {
        fmt::format("for many queries, wgmma takes heads that are multiples of 64 channels, up to 576 with "
                    "values of 512; these have {} and {}",
                    op.keys.channels, op.values.channels)};
  }
  return {};
}

std::vector<AttentionTiles> offered_tiles(const Attention& op, i64 most_tokens) {
  const int rows = decode_rows(op);
  const bool prefills = rows == 0 || (op.q_starts && most_tokens > rows / op.group());
  const auto prefill = prefills ? prefill_tile(op) : std::nullopt;
  if (rows == 0) return {{.prefill = prefill}};
  std::vector<AttentionTiles> offered;
  // Memory serves runs of 256 bytes at its full speed. More heads leave more state to merge.
  const int usual = std::bit_floor<unsigned>(std::max(256 / (op.keys.channels * code_bytes(op)), 1));
  // The heads of a tile decide the order of the sums.
  for (const int heads : op.batch_invariant ? std::vector{usual} : std::vector{usual, 1, 4}) {
    const auto decode = decode_tile(op, rows, heads);
    const auto same = [&](const AttentionTiles& other) { return other.decode->heads == decode->heads; };
    if (decode && std::ranges::none_of(offered, same)) offered.push_back({decode, prefill});
  }
  return offered;
}

}  // namespace jit
