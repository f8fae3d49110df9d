#include "tests/kernels/attention/reference.hpp"
#include "tests/random/sample.hpp"

namespace jit::test {
namespace {

using draw::chance;
using draw::one_of;
using enum DType;

constexpr std::int64_t kMostProducts = 60'000'000;  // Of q's channels with keys, in one launch.

int between(int low, int high) { return static_cast<int>(draw::between(low, high)); }
int size(int most) { return static_cast<int>(draw::size(most)); }

void draw_usual_heads(AttentionCase& c) {
  std::tie(c.channels, c.v_channels) =
      one_of<std::pair<int, int>>({{128, 128}, {128, 128}, {64, 64}, {256, 256}, {192, 128}, {576, 512}});
  c.latent = c.channels == 576;
  c.kv_heads = c.latent ? 1 : between(1, 3);
  c.group = c.latent ? one_of({16, 16, 8, 20, 128}) : one_of({4, 1, 7, 8, 16});
  c.page = one_of({16, 16, 32, 64, 128, 48, 256});
}

void draw_any_heads(AttentionCase& c) {
  const int cell = c.shuffle ? 16 / size_of(c.cache_dtype) : 1;
  c.channels = (size(chance(10) ? 1024 : 200) + cell - 1) / cell * cell;
  c.latent = chance(20);
  c.v_channels = c.latent ? size(c.channels) : chance(50) ? size(200) : c.channels;
  c.kv_heads = between(1, 4);
  c.group = size(12);
  c.page = c.shuffle ? cell * between(1, 4) : one_of({16, 0, 1, 7, 24});
  c.v_mean = 5;  // The few channels of a small head could otherwise all cancel.
}

void draw_sequences(AttentionCase& c) {
  c.has_starts = chance(70);
  const int most_rows = c.has_starts ? one_of({1, 5, 5, 40, 300}) : 1;
  std::int64_t budget = kMostProducts / (c.heads() * c.channels);
  for (auto count = draw::extent(9); count > 0 && budget > 0; --count) {
    const int rows = !c.has_starts || chance(30) ? 1 : static_cast<int>(draw::extent(most_rows));
    const int longest = static_cast<int>(std::min<std::int64_t>(budget / std::max(rows, 1) + 1, 1200));
    c.sequences.push_back(
        {rows, chance(20) ? std::min(rows, longest) : static_cast<int>(draw::extent(longest))});
    budget -= std::int64_t{rows} * c.sequences.back().length;
  }
  if (c.has_starts && chance(25)) c.rows_before = between(0, 3);
  if (c.has_starts && chance(25)) c.rows_after = size(140);
}

void draw_softmax(AttentionCase& c) {
  if (chance(20)) c.softmax_scale = one_of({0.05F, 0.11F});
  c.causal = !chance(20);
  if (chance(30)) c.window = size(300);
  c.sinks = chance(25);
  c.lse = chance(40);
  c.batch_invariant = chance(20);
  if (chance(25)) c.score = one_of({kSoftCap, kAlibi});
  if (chance(25)) c.mask = one_of({kChunks, kStripes, kReach});
  c.q_deviation = one_of({1.0, 1.0, 3.0, 0.0});
}

}  // namespace

Sample draw_attention() {
  const bool usual = !chance(25);
  AttentionCase c;
  c.dtype = one_of({bf16, bf16, f16});
  c.cache_dtype = one_of({e4m3, e4m3, e4m3, c.dtype, c.dtype, e5m2, one_of({bf16, f16})});
  c.index_dtype = draw_index_type();
  c.shuffle = chance(15);
  c.layout = c.shuffle || chance(50) ? one_of({"kv_first", "blocks_first", ""}) : one_of({"hnd", "packed"});
  c.scale_per = c.v_scale_per = one_of({"tensor", "head", "token_head"});
  if (chance(20)) c.v_scale_per = one_of({"tensor", "head", "token_head"});
  usual ? draw_usual_heads(c) : draw_any_heads(c);
  draw_sequences(c);
  draw_softmax(c);
  c.poison = usual;  // A stride of 0 would spread it.

  Sample sample{.spec = c.spec(), .dims = c.dims()};
  if (usual) {
    sample.for_tma = {"q", "out"};
    sample.dense = {"k_cache", "v_cache", "k_scale", "v_scale"};
  }
  sample.inputs = [=] { return c.inputs(); };
  sample.check = [=](const HostTensors& before, const HostTensors& after) {
    EXPECT_TRUE(AttentionReference(c, before).matches(after));
  };
  return sample;
}

}  // namespace jit::test
