#include <nlohmann/json.hpp>

#include "tests/kernels/gemm/fixture.hpp"
#include "tests/kernels/gemm/four_bit_case.hpp"
#include "tests/random/sample.hpp"

namespace jit::test {
namespace {

using draw::chance;
using i64 = std::int64_t;

FourBit::Kind draw_kind() {
  if (chance(20)) return {"nvfp4", 16, DType::e4m3};
  if (chance(50)) return {};
  return {"int4", 32 * i64{draw::one_of({1, 2, 3, 4, 4, 6, 8})}, draw_float_type(), chance(40)};
}

// A host may lack either target, and both give the same bytes.
Runtime any_runtime() { return Runtime({.target = why_unavailable("cuda").empty() ? "cuda" : "cpu"}); }

}  // namespace

// Against dense operands. What the bytes mean is for the samples of gemm to check.
Sample draw_pack4() {
  const FourBit::Kind kind = draw_kind();
  std::vector<Size> shape = {draw::extent(100), kind.group * draw::size(12)};
  if (chance(50)) shape.insert(shape.begin(), draw::extent(4));
  const FourBit weights(kind, shape);
  return {
      .spec = Spec(weights.pack_spec()).canonical(),
      .inputs = [=] { return weights.checkpoint(); },
      .check =
          [=](const HostTensors& before, const HostTensors& after) {
            EXPECT_TRUE(tools::run_kernel(any_runtime().get_kernel(weights.pack_spec()), before) == after);
          },
      .dense = {"packed"}};
}

Sample with_four_bits(GemmSpec spec, GemmInputs wanted) {
  const FourBit::Kind kind = draw_kind();
  DimValues& dims = wanted.dims;
  dims["K"] = (dims["K"] / kind.group + 1) * kind.group;
  if (kind.format == "nvfp4" || chance(30)) spec.a.dtype = draw_16_bit_type(), spec.a_scale = {};
  spec.b.dtype = DType::e4m3;
  spec.b_scale = per_tensor();
  std::vector<Size> shape;
  for (const Size& name : spec.b.shape) shape.emplace_back(dims.at(std::get<std::string>(name)));

  const GemmSpec alone{.a = {DType::bf16, shape}, .out = {DType::f32}, .b_packing = kind.packing(shape)};
  nlohmann::json packed = nlohmann::json::parse(Spec(spec).canonical());
  for (const char* key : {"b", "b_scale"}) packed.erase(key);
  packed["b_packing"] = nlohmann::json::parse(Spec(alone).canonical())["b_packing"];
  return {.spec = packed.dump(),
          .dims = dims,
          .inputs =
              [=] {
                Runtime runtime = any_runtime();
                return FourBit(kind, shape).packed_in(make_inputs(spec, wanted), "b", runtime);
              },
          .check =
              [=](const HostTensors& before, const HostTensors& after) {
                expect_exact(spec, FourBit(kind, shape).widened_in(before, "b"), after.at("out"));
              },
          .for_tma = {"a"},
          .fixed_names = {"B", "N", "K"},
          .dense = {"b", "b_scale"},
          .needs_wgmma = true};
}

}  // namespace jit::test
