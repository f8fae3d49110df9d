#include <algorithm>

#include <fmt/format.h>

#include "tests/kernels/kv/reference.hpp"
#include "tests/kernels/quantize/fixture.hpp"
#include "tests/random/sample.hpp"

namespace jit::test {
namespace {

using draw::chance;
using draw::one_of;
using enum DType;

constexpr int kMostElements = 60'000;  // Of k.

int between(int low, int high) { return static_cast<int>(draw::between(low, high)); }
int size(int most) { return static_cast<int>(draw::size(most)); }

int draw_channels(int most) {
  return chance(50) ? size(chance(15) ? most : 300) : one_of({16, 32, 64, 96, 128, 128, 192, 256, 576});
}

KvCase draw_cache() {
  KvCase c;
  c.dtype = draw_float_type();
  c.v_dtype = chance(20) ? draw_float_type() : c.dtype;
  c.index_dtype = draw_index_type();
  c.cache_dtype = one_of({e4m3, e4m3, e5m2, bf16, f16});
  c.shuffle = chance(30);
  const int most = c.shuffle ? 1024 : 2048;
  const int cell = c.shuffle ? 16 / size_of(c.cache_dtype) : 1;
  c.channels = (draw_channels(most) + cell - 1) / cell * cell;
  c.v_channels = chance(40) ? (chance(40) ? 0 : draw_channels(most)) : c.channels;
  const int widest = std::max(c.channels, c.v_channels);
  c.heads = between(1, std::min(9, 2048 / widest));
  c.tokens = static_cast<int>(draw::extent(std::min(600, kMostElements / widest / c.heads)));

  c.block_size = c.shuffle ? cell * between(1, 4) : one_of({16, 16, 0, 1, 7, 24, 64});
  if (c.block_size != 0 && chance(50))
    c.layout = c.shuffle || chance(50) ? one_of({"kv_first", "blocks_first"}) : one_of({"hnd", "packed"});
  if (size_of(c.cache_dtype) == 1) {
    c.scale_per = c.v_scale_per = one_of({"tensor", "head", "token_head"});
    if (chance(20)) c.v_scale_per = one_of({"tensor", "head", "token_head"});
  }
  if (chance(25)) c.padding_slot = between(0, 5);
  c.consecutive = chance(40);
  c.q_heads = 0;
  c.norm = c.rope = std::nullopt;
  return c;
}

// Its length is a multiple of `step`.
KvCase::Range draw_range(int channels, int step) {
  if (!chance(50)) return {0, channels / step * step};
  const int unit = channels >= 16 && chance(60) ? 16 : step;
  const int length = unit * between(1, channels / unit);
  const int begin = between(0, channels - length);
  return {unit == 16 ? begin / 8 * 8 : begin, (unit == 16 ? begin / 8 * 8 : begin) + length};
}

void draw_norm(KvCase& c) {
  c.norm = draw_range(c.channels, 1);
  c.eps = one_of({1e-6F, 1e-3F, 0.5F});
  c.one_plus = chance(30);
  c.norm_k_only = chance(20);
  c.weight_dtype = chance(25) ? draw_float_type() : c.dtype;
}

void draw_rope(KvCase& c) {
  c.rope = draw_range(c.channels, 2);
  c.gptj = chance(40);
  c.rope_k_only = chance(20);
  c.table_dtype = draw_float_type();
  if (!chance(30)) return;
  const int pairs = (c.rope->end - c.rope->begin) / 2;
  const int first = between(0, pairs);
  const int second = between(0, pairs - first);
  c.sections = {first, second, pairs - first - second};
  c.interleaved = chance(50);
}

// How a gather finds its tokens.
struct Lookup {
  std::string keys, row_names;
  HostTensors inputs;
  Extents rows;
  std::vector<double> slots;  // For each row.
};

Lookup draw_slots(const KvCase& c, DimValues& dims) {
  const std::vector<double> slots = draw_counts(dims["M"] = c.tokens, c.capacity(), c.index_dtype);
  return {fmt::format(R"("slots": {{"dtype": "{}"}})", name_of(c.index_dtype)),
          R"("M")",
          {{"slots", tensor_of(c.index_dtype, {c.tokens}, slots)}},
          {c.tokens},
          slots};
}

Lookup draw_sequences(const KvCase& c, DimValues& dims, bool packed) {
  const int block = std::max(c.block_size, 1);
  const std::int64_t sequences = dims["S"] = draw::extent(7);
  const std::int64_t longest = c.tokens / std::max<std::int64_t>(sequences, 1);
  const std::int64_t columns = dims["C"] = longest / block + between(0, 2);
  const DType index = c.index_dtype;
  const DType lens_dtype = draw_index_type();
  const std::vector<double> table = draw_counts(sequences * columns, dims["blocks"], index);
  const std::vector<double> lens = draw_counts(sequences, longest, lens_dtype);
  Lookup lookup{fmt::format(R"("block_table": {{"dtype": "{}", "shape": ["S", "C"]}}, )"
                            R"("seq_lens": {{"dtype": "{}"}})",
                            name_of(index), name_of(lens_dtype)),
                packed ? R"("M")" : R"("S", "L")",
                {{"block_table", tensor_of(index, {sequences, columns}, table)},
                 {"seq_lens", tensor_of(lens_dtype, {sequences}, lens)}}};

  std::vector<double> starts;
  for (std::int64_t s = 0; s < sequences; ++s) {
    if (packed) lookup.slots.insert(lookup.slots.end(), between(0, 2), -1);
    starts.push_back(static_cast<double>(lookup.slots.size()));
    // A packed sequence gets room for all the tokens that the table can hold of it.
    const double room = packed ? std::clamp<double>(lens[s], 0, columns * block) : longest;
    for (int i = 0; i < room; ++i) {
      const bool held = i < lens[s] && i / block < columns;
      lookup.slots.push_back(held ? table[s * columns + i / block] * block + i % block : -1);
    }
  }
  if (!packed) {
    lookup.rows = {sequences, dims["L"] = longest};
    return lookup;
  }
  lookup.inputs["seq_starts"] = tensor_of(index, {sequences}, starts);
  lookup.rows = {dims["M"] = std::max<std::int64_t>(std::ssize(lookup.slots) + between(-3, 3), 0)};
  lookup.slots.resize(lookup.rows[0], -1);
  return lookup;
}

}  // namespace

Sample draw_kv_write() {
  KvCase c = draw_cache();
  if (chance(65)) {
    c.q_heads = between(1, 3 * c.heads);
    c.q_dtype = chance(20) ? draw_float_type() : c.dtype;
    c.in_place = chance(30);
  }
  c.return_kv = chance(25);
  c.divides = size_of(c.cache_dtype) == 1 && chance(30);
  if (chance(55)) draw_norm(c);
  if (c.channels > 1 && chance(60)) draw_rope(c);

  Sample sample{c.write_spec(),
                {{"M", c.tokens}, {"blocks", c.cache_shape("k")[0]}},
                [c] { return c.write_inputs(); },
                [c](const HostTensors& before, const HostTensors& after) {
                  EXPECT_TRUE(is_kv_write_of(c, before, after));
                }};
  if (c.rope) sample.dims["P"] = KvCase::kPositions;
  return sample;
}

Sample draw_kv_gather() {
  const KvCase c = draw_cache();
  Sample sample{.dims = {{"blocks", c.cache_shape("k")[0]}}};
  const Lookup lookup = chance(65) ? draw_sequences(c, sample.dims, chance(50)) : draw_slots(c, sample.dims);
  sample.spec = c.gather_spec(lookup.row_names, lookup.keys);
  sample.inputs = [=] {
    HostTensors inputs = c.full_caches();
    inputs.insert(lookup.inputs.begin(), lookup.inputs.end());
    return inputs;
  };
  sample.check = [=](const HostTensors& before, const HostTensors& after) {
    expect_same_bits(after, kv_gather_of(c, before, lookup.rows, lookup.slots));
  };
  return sample;
}

}  // namespace jit::test
