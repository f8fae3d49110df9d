#include <cmath>

#include <gmock/gmock.h>

#include "tests/kernels/moe/reference.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/targets.hpp"

namespace jit::test {
namespace {

using enum DType;
using testing::ElementsAre;
using tools::HostTensors;

const RouteSpec kQwen{.logits = {bf16, {"T", 128}}, .top_k = 8, .renormalize = true};
const RouteSpec kDeepSeek{.logits = {f32, {"T", 256}},
                          .top_k = 8,
                          .scoring = "sigmoid",
                          .renormalize = true,
                          .bias = TensorSpec{f32},
                          .groups = 8,
                          .top_groups = 4,
                          .scale = 2.5F};

class Route : public OnEachTarget {
 protected:
  static void check(const RouteSpec& spec, std::int64_t tokens) {
    const std::int64_t experts = std::get<std::int64_t>(spec.logits.shape[1]);
    HostTensors inputs = {{"logits", random_tensor(*spec.logits.dtype, {tokens, experts}, 1, 2)}};
    if (spec.bias) inputs["bias"] = random_tensor(f32, {experts}, 2, 0.2);
    reference::expect_routed(spec, inputs, run(Spec(spec).canonical(), inputs));
  }

  static std::vector<double> ids_for(RouteSpec spec, const std::vector<double>& logits) {
    spec.logits = {f32, {1, std::ssize(logits)}};
    const HostTensors inputs = {{"logits", tensor_of(f32, {1, std::ssize(logits)}, logits)}};
    return values_of(run(Spec(spec).canonical(), inputs).at("ids"));
  }
};

TEST_P(Route, AsPublicModelsDo) {
  for (const std::int64_t tokens : {0, 1, 131}) {
    check(kQwen, tokens);
    check(kDeepSeek, tokens);
  }
  check({.logits = {f16, {"T", 160}}, .top_k = 6, .groups = 8, .top_groups = 3}, 50);
  check({.logits = {f32, {"T", 1000}}, .top_k = 32, .groups = 100, .top_groups = 40}, 9);
}

TEST_P(Route, TiesGoToTheLowerIndex) {
  EXPECT_THAT(ids_for({.top_k = 4}, {1, 2, 0, 2, 1, 1}), ElementsAre(1, 3, 0, 4));
  EXPECT_THAT(ids_for({.top_k = 2, .groups = 3, .top_groups = 1}, {0, 0, 1, 5, 5, 4}), ElementsAre(3, 2));
  EXPECT_THAT(ids_for({.top_k = 3}, std::vector<double>(70)), ElementsAre(0, 1, 2));
}

TEST_P(Route, IdsStayDistinctAmongNaNs) {
  EXPECT_THAT(ids_for({.top_k = 3}, {1, NAN, 2, 0}), ElementsAre(0, 1, 2));
  EXPECT_THAT(ids_for({.top_k = 4, .scoring = "sigmoid"}, {NAN, -HUGE_VAL, NAN, 3}), ElementsAre(3, 1, 0, 2));
  EXPECT_THAT(ids_for({.top_k = 2, .groups = 2}, {NAN, NAN, NAN, NAN}), ElementsAre(0, 1));
}

KJ_TEST_ON_EACH_TARGET(Route);

TEST(RouteSpec, RefusalsNameTheCause) {
  const TensorSpec logits{f32, {"T", 12}};
  for (const auto& [spec, cause] :
       {std::pair{RouteSpec{.logits = logits, .top_k = 2, .groups = 5}, "must divide the 12 experts"},
        {{.logits = logits, .top_k = 7, .groups = 4, .top_groups = 2}, "only 6 experts"},
        {{.logits = logits, .top_k = 1, .bias = TensorSpec{}, .groups = 12}, "two best experts"},
        {{.logits = logits, .top_k = 1, .scoring = "softmx"}, "softmax"},
        {{.logits = {f32, {"T", "E"}}, .top_k = 1}, "from 1 to 1024"}})
    EXPECT_TRUE(refuses([&, &spec = spec] { (void)Spec(spec); }, cause));
}

TEST(RouteCompiles, ForEachGpu) {
  for (const Target target : kGpuTargets) {
    for (const RouteSpec& spec : {kQwen, kDeepSeek}) expect_compiles_cleanly(Spec(spec).canonical(), target);
  }
}

}  // namespace
}  // namespace jit::test
