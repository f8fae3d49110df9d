#include <algorithm>
#include <utility>

#include "tests/kernels/gemm/fixture.hpp"
#include "tests/kernels/gemm/four_bit_case.hpp"
#include "tests/kernels/moe/case.hpp"
#include "tests/random/sample.hpp"

namespace jit::test {
namespace {

using draw::between;
using draw::chance;
using draw::one_of;
using i64 = std::int64_t;

ScaleSpec draw_weight_scale(i64 experts) {
  return one_of({per_block(128), per_block(128, 128, "gemm"), per_block(64, 64), per_block(32, 32),
                 per_block(1, 32), per_row(), per_tensor(),
                 ScaleSpec{.block = "tensor", .shape = {experts}}});
}

// Even or skewed, and some that name no expert.
std::vector<double> draw_ids(i64 count, i64 experts, DType dtype) {
  const i64 favourite = between(0, experts - 1);
  const int skew = one_of({0, 0, 60, 100});
  std::vector<double> ids = chance(50) ? draw_counts(count, experts, dtype) : std::vector<double>(count);
  for (double& id : ids) {
    if (id == 0) id = static_cast<double>(chance(skew) ? favourite : between(0, experts - 1));
  }
  return ids;
}

// The reference gets the weights' values.
void use_four_bits(Sample& sample, const MoeCase& layer, const FourBit::Kind& kind) {
  MoeSpec plain = layer.spec;
  plain.w1_scale = plain.w2_scale = per_tensor();
  MoeSpec packed = plain;
  packed.w1_packing = kind.packing(std::exchange(packed.w1, {}).shape);
  packed.w2_packing = kind.packing(std::exchange(packed.w2, {}).shape);
  packed.w1_scale = packed.w2_scale = {};
  sample.spec = Spec(packed).canonical();
  sample.inputs = [=, others = sample.inputs] {
    Runtime runtime = any_runtime();
    const HostTensors first = FourBit(kind, plain.w1.shape).packed_in(others(), "w1", runtime);
    return FourBit(kind, plain.w2.shape).packed_in(first, "w2", runtime);
  };
  sample.check = [=, recipe = layer.recipe](const HostTensors& before, const HostTensors& after) {
    const HostTensors first = FourBit(kind, plain.w1.shape).widened_in(before, "w1");
    reference::expect_moe(plain, recipe, FourBit(kind, plain.w2.shape).widened_in(first, "w2"),
                          after.at("out"));
  };
  sample.dense = {"w1", "w1_scale", "w2", "w2_scale"};
}

}  // namespace

Sample draw_moe() {
  const i64 experts = draw::size(chance(15) ? 70 : 8), top_k = draw::size(chance(20) ? 16 : 4);
  MoeCase::Sizes sizes{experts, 15 + draw::size(300), 31 + draw::size(200), top_k};
  const bool in_16_bits = chance(25);
  const auto four_bits = in_16_bits && chance(40) ? std::optional(draw_four_bit_kind()) : std::nullopt;
  if (in_16_bits) {
    const i64 grain = four_bits ? four_bits->group : 16;  // Only TMA can load the weights then.
    for (i64* width : {&sizes.hidden, &sizes.inner}) *width = (*width + grain - 1) / grain * grain;
  }
  // The sums of unscaled 4-bit weights would overflow f16.
  const DType dtype = four_bits ? DType::bf16 : in_16_bits ? draw_16_bit_type() : draw_float_type();
  MoeCase layer(sizes,
                in_16_bits
                    ? "none"
                    : one_of({"vllm_group", "te_1x128", "fbgemm_row", "mslk_row", "te_current", "static"}),
                dtype);
  MoeSpec& spec = layer.spec;
  if (chance(25))
    layer.use_squared_relu(one_of<std::vector<Size>>({{1}, {sizes.inner}, {experts, sizes.inner}}));
  spec.w1_scale = draw_weight_scale(experts);
  spec.w2_scale = draw_weight_scale(experts);
  for (const auto& [codes, scale] : {std::pair{&spec.w1, &spec.w1_scale}, {&spec.w2, &spec.w2_scale}}) {
    if (in_16_bits && chance(40)) codes->dtype = spec.x.dtype, *scale = {};
  }
  spec.ids.dtype = draw_index_type();
  spec.weights = {draw_float_type()};
  if (chance(30)) spec.w1_bias = {draw_float_type()};
  if (chance(30)) spec.w2_bias = {draw_float_type()};
  spec.fast_accum = chance(30);
  spec.batch_invariant = chance(15) && spec.recipe.preset != "te_current";
  const std::vector<double> map =
      chance(25) ? draw_ids(between(1, 3 * experts), experts, DType::i32) : std::vector<double>();
  if (!map.empty()) spec.expert_map = {DType::i32, {std::ssize(map)}};

  const i64 tokens = draw::extent(chance(50) ? 900 / top_k : 20);
  const std::vector<double> ids =
      draw_ids(tokens * top_k, map.empty() ? experts : std::ssize(map), *spec.ids.dtype);
  Sample sample{Spec(spec).canonical(),
                {{"T", tokens}},
                [=] { return layer.inputs(ids, map); },
                [=](const HostTensors& before, const HostTensors& after) {
                  reference::expect_moe(layer.spec, layer.recipe, before, after.at("out"));
                }};
  sample.needs_wgmma = in_16_bits;
  if (in_16_bits || chance(80)) sample.for_tma = {"w1", "w2"};
  if (four_bits) use_four_bits(sample, layer, *four_bits);
  return sample;
}

Sample draw_route() {
  const i64 groups = chance(50) ? 1 : draw::size(40), size = 1 + draw::size(1024 / groups - 1),
            tokens = draw::extent(40);
  RouteSpec spec{.logits = {draw_float_type(), {"T", groups * size}},
                 .scoring = one_of({"softmax", "sigmoid"}),
                 .renormalize = chance(50),
                 .groups = groups,
                 .top_groups = between(1, groups),
                 .scale = one_of({1.0F, 2.5F})};
  spec.top_k = draw::size(std::min<i64>(size * *spec.top_groups, 32));
  if (chance(40)) spec.bias = {draw_float_type()};
  const auto inputs = [=] {
    HostTensors tensors = {{"logits", random_tensor(*spec.logits.dtype, {tokens, groups * size}, 1, 2)}};
    if (spec.bias) tensors["bias"] = random_tensor(*spec.bias->dtype, {groups * size}, 2, 0.2);
    return tensors;
  };
  return {Spec(spec).canonical(),
          {{"T", tokens}},
          inputs,
          [=](const HostTensors& before, const HostTensors& after) {
            reference::expect_routed(spec, before, after);
          }};
}

}  // namespace jit::test
