#include <algorithm>

#include "tests/kernels/gemm/fixture.hpp"
#include "tests/kernels/moe/case.hpp"
#include "tests/random/sample.hpp"

namespace jit::test {
namespace {

using draw::between;
using draw::chance;
using draw::one_of;
using i64 = std::int64_t;

ScaleSpec draw_weight_scale(i64 experts) {
  return one_of({per_block(128), per_block(128, 128, "gemm"), per_block(64, 64), per_row(), per_tensor(),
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

}  // namespace

Sample draw_moe() {
  const i64 experts = draw::size(chance(15) ? 70 : 8), top_k = draw::size(chance(20) ? 16 : 4);
  const MoeCase::Sizes sizes{experts, 15 + draw::size(300), 31 + draw::size(200), top_k};
  MoeCase layer(sizes, one_of({"vllm_group", "te_1x128", "fbgemm_row", "mslk_row", "te_current", "static"}),
                draw_float_type());
  MoeSpec& spec = layer.spec;
  if (chance(25))
    layer.use_squared_relu(one_of<std::vector<Size>>({{1}, {sizes.inner}, {experts, sizes.inner}}));
  spec.w1_scale = draw_weight_scale(experts);
  spec.w2_scale = draw_weight_scale(experts);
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
  if (chance(80)) sample.for_tma = {"w1", "w2"};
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
