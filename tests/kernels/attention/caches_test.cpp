// Attention reads whatever kv_write stores.

#include "tests/kernels/attention/fixture.hpp"

namespace jit::test {
namespace {

using enum DType;

class AttentionCaches : public AttentionFixture {};

TEST_P(AttentionCaches, Fp8) {
  check_batches({});
  check_batches({.dtype = f16, .page = 64});
  check_batches({.cache_dtype = e5m2, .page = 32});
}

TEST_P(AttentionCaches, SixteenBitsInTheDtypeOfQ) {
  check_batches({.cache_dtype = bf16});
  check_batches({.channels = 64, .dtype = f16, .cache_dtype = f16, .page = 128});
}

TEST_P(AttentionCaches, SixteenBitsInAnotherDtype) {
  check_batches({.cache_dtype = f16, .page = 32});
  check_batches({.channels = 64, .dtype = f16, .cache_dtype = bf16});
}

TEST_P(AttentionCaches, InterleavedLayouts) {
  check_batches({.group = 8, .layout = "blocks_first"});
  check_batches({.channels = 192, .v_channels = 128, .page = 32, .layout = "packed"});
  check_batches({.channels = 64, .cache_dtype = bf16, .layout = "packed"});
}

TEST_P(AttentionCaches, HeadsOutsideTokensAndBlocksWithGaps) {
  check_batches({.kv_heads = 3, .page = 48, .layout = "hnd"});
  check_batches({.cache_dtype = bf16, .page = 64, .layout = "hnd"});
  check_batches({.channels = 64, .layout = ""});
}

TEST_P(AttentionCaches, Shuffled) {
  check_batches({.shuffle = true});
  check_batches({.channels = 64, .cache_dtype = bf16, .page = 32, .layout = "blocks_first", .shuffle = true});
  check_batches(
      {.channels = 192, .v_channels = 128, .page = 128, .shuffle = true, .scale_per = "token_head"});
}

TEST_P(AttentionCaches, ScalesForEachHead) {
  check_batches({.kv_heads = 3, .scale_per = "head"});
  check_batches({.channels = 64, .page = 64, .scale_per = "head", .v_scale_per = "token_head"});
}

TEST_P(AttentionCaches, ScalesForEachToken) {
  check_batches({.scale_per = "token_head", .lse = true});
  check_batches({.channels = 256, .page = 48, .scale_per = "token_head", .v_scale_per = "tensor"});
}

// A 16-bit cache needs no scale to hold large or small values, and an FP8 one may have any.
TEST_P(AttentionCaches, ValuesFarFromOne) {
  check_batches({.cache_dtype = bf16, .q_deviation = 1e-6, .k_deviation = 1e6});
  AttentionCase c{.sequences = mixed(), .scale_per = "token_head"};
  for (const double factor : {1e-7, 1e7}) {
    c.q_deviation = 1 / factor;
    HostTensors inputs = c.inputs();
    for (const char* name : {"k_scale", "v_scale"}) {
      std::vector<double> scales = values_of(inputs[name]);
      for (double& scale : scales) scale *= factor;
      inputs[name] = tensor_of(f32, inputs[name].shape, scales);
    }
    check(c, inputs);
  }
}

TEST_P(AttentionCaches, UnpagedAndWithWideIndices) {
  check_batches({.channels = 64, .page = 0, .scale_per = "token_head"});
  check_batches({.index_dtype = i64});
}

TEST_P(AttentionCaches, NothingContiguousOrAligned) {
  check_batches({.channels = 45, .v_channels = 23, .page = 7, .scattered = true});
  check_batches({.channels = 64, .cache_dtype = f16, .shuffle = true, .scattered = true});
}

TEST_P(AttentionCaches, LatentWithFewHeads) {
  const AttentionCase c{
      .kv_heads = 1, .group = 16, .channels = 576, .v_channels = 512, .latent = true, .page = 64};
  check_batches(c);
  AttentionCase wide = c;
  wide.cache_dtype = bf16;
  wide.page = 16;
  check_batches(wide);
}

TEST_P(AttentionCaches, LatentWithManyHeads) {
  for (const DType cache_dtype : {e4m3, bf16}) {
    AttentionCase c{.sequences = {{1, on_gpu() ? 2100 : 70}, {1, 1}, {1, 33}},
                    .has_starts = false,
                    .kv_heads = 1,
                    .group = 128,
                    .channels = 576,
                    .v_channels = 512,
                    .latent = true,
                    .cache_dtype = cache_dtype,
                    .page = 64,
                    .softmax_scale = 0.07F,
                    .lse = true};
    check(c);
    if (!on_gpu()) continue;
    c.sequences = {{2, 1300}, {70, 200}, {1, 64}};
    c.has_starts = true;
    check(c);
  }
}

TEST_P(AttentionCaches, LatentInOtherSizesAndLayouts) {
  check_batches({.v_channels = 64, .latent = true, .scale_per = "token_head"});
  check_batches({.channels = 48, .v_channels = 21, .latent = true, .shuffle = true, .scale_per = "head"});
}

KJ_TEST_ON_EACH_TARGET(AttentionCaches);

}  // namespace
}  // namespace jit::test
