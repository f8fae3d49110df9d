#include <algorithm>

#include "tests/kernels/gemm/fixture.hpp"
#include "tests/kernels/gemm/weight_parts_case.hpp"
#include "tests/kernels/quantize/fixture.hpp"
#include "tests/random/sample.hpp"

namespace jit::test {
namespace {

using draw::chance;
using draw::one_of;
using i64 = std::int64_t;

constexpr i64 kMostProducts = 50'000'000;
constexpr i64 kMostElements = 400'000;  // Of one operand.

ScaleSpec draw_scale(bool in_blocks) {
  if (!in_blocks) return one_of({per_row(), per_row(), per_tensor()});
  const i64 rows = chance(20) ? draw::size(300) : one_of({1, 128});
  const i64 cols = one_of({128, 128, 128, 128, 32, 64, 96, 192, 256, 384});
  return per_block(rows, cols, one_of({"plain", "gemm"}));
}

// K reaches 17 steps, which eight blocks can share.
DimValues draw_extents(i64 batches) {
  const i64 copies = std::max<i64>(batches, 1);
  const i64 k = chance(30) ? draw::between(400, 2100) : draw::extent(1100);
  const i64 rows = kMostElements / copies / std::max<i64>(k, 1);
  const i64 m = draw::extent(std::min<i64>(rows, chance(10) ? 4500 : 600));
  const i64 room =
      std::min(kMostProducts / std::max<i64>(k, 1), kMostElements) / copies / std::max<i64>(m, 1);
  return {{"M", m}, {"N", draw::extent(std::min({rows, room, i64{900}}))}, {"K", k}};
}

// The result leaves as FP8. Groups get the recipes that write the rows of no group too.
void add_cast(Sample& sample, const GemmSpec& plain, const GemmInputs& wanted) {
  const char* preset = plain.group_sizes || plain.row_counts || chance(30)
                           ? one_of({"fbgemm_row", "te_current", "te_128x128"})
                           : one_of({"vllm_group", "te_1x128", "static", "te_delayed"});
  GemmSpec spec = plain;
  spec.out = {};
  spec.recipe = {preset};
  if (spec.recipe->preset == "te_current" || spec.recipe->preset == "te_128x128")
    spec.batch_invariant = false;
  sample.spec = Spec(spec).canonical();
  sample.inputs = [=] {
    HostTensors inputs = make_inputs(plain, wanted);
    inputs.erase("out");
    inputs[spec.recipe->preset == "static" ? "out_scale" : "multiplier"] = scalar(0.75);
    return inputs;
  };
  sample.check = [=](HostTensors before, const HostTensors& after) {
    before["out"] = poisoned(DType::bf16, after.at("out").shape);
    std::vector<double> result;
    for (const std::optional<double> value : reference::gemm(plain, before))
      result.push_back(value.value_or(0));
    const HostTensors want =
        reference::quantize({reference::preset(preset)},
                            {{"x", tensor_of(DType::bf16, after.at("out").shape, result)},
                             {spec.recipe->preset == "static" ? "scale" : "multiplier", scalar(0.75)}});
    for (const auto& [name, tensor] : after)
      EXPECT_EQ(values_of(tensor), values_of(want.at(name == "out"         ? "q"
                                                     : name == "out_scale" ? "scale"
                                                                           : name)))
          << name;
  };
}

// N is cut into parts, whose rows are numbers.
Sample in_parts(GemmSpec spec, GemmInputs wanted) {
  i64 left = wanted.dims["N"];
  Extents rows(spec.activation ? 2 : draw::between(1, 4), left / 2);
  if (!spec.activation) {
    const i64 grain = one_of({1, 8, 64, 64, 128});  // Stores by TMA, and wide ones, depend on the seams.
    for (i64& part : rows) left -= part = draw::between(0, left / grain) * grain;
    rows.back() += left;
  }
  for (auto& [name, input] : spec.inputs)
    std::ranges::replace(input.shape, Size("N"), Size(wanted.dims["N"]));
  if (spec.bias) spec.bias->shape = {};
  spec.dims.erase("N");
  wanted.dims.erase("N");
  const InParts parts{spec, rows, {}, static_cast<unsigned>(draw::between(0, 15))};
  Sample sample{Spec(parts.spec()).canonical(), wanted.dims,
                [=] { return make_inputs(parts.spec(), wanted); },
                [=](const HostTensors& before, const HostTensors& after) {
                  parts.expect_exact(before, after.at("out"));
                }};
  if (chance(80)) sample.for_tma = {"a", "b0", "b1", "b2", "b3"};
  if (chance(40)) sample.for_tma.insert("out");
  return sample;
}

}  // namespace

Sample draw_gemm() {
  enum class Form : std::uint8_t { plain, batched, masked, stacked };
  using enum Form;
  const Form form = one_of({plain, plain, plain, batched, masked, stacked});
  // A warp looks through 32 groups at a time.
  const i64 batches = form == plain ? 1 : draw::extent(chance(15) ? 70 : 5);
  GemmInputs wanted{.dims = draw_extents(batches)};

  const bool in_blocks = chance(45);
  GemmSpec spec{.a = {draw_fp8_type(), {"M", "K"}},
                .b = {draw_fp8_type(), {"N", "K"}},
                .a_scale = draw_scale(in_blocks != chance(10)),
                .b_scale = draw_scale(in_blocks != chance(10)),
                .out = {draw_float_type()},
                .accumulate = chance(15),
                .fast_accum = chance(50),
                .batch_invariant = chance(15),
                .constant_weights = chance(30)};
  if (form != plain) {
    wanted.dims["B"] = batches;
    spec.b.shape = {"B", "N", "K"};
    if (form != stacked) spec.a.shape = {"B", "M", "K"};
  }
  if (form == masked || form == stacked) {
    const DType index = draw_index_type();
    (form == masked ? spec.row_counts : spec.group_sizes) = {index};
    const i64 rows = wanted.dims["M"];
    wanted.counts = draw_counts(batches, form == masked ? rows : 2 * rows / (batches + 1) + 1, index);
    if (chance(30)) spec.expected_rows = draw::extent(300);
  }
  // Stores are deferred only if there are many tiles for each SM, as the planner assumes of a named N.
  const bool wide = form == plain && !in_blocks && chance(35);
  if (wide) {
    wanted.dims = {{"M", draw::between(1025, 1300)}, {"N", 8 * draw::size(45)}, {"K", draw::size(300)}};
    spec.dims["N"].multiple_of = 8;
    spec.out = {one_of({DType::bf16, DType::f16})};
    spec.fast_accum = true;
  }
  if (chance(20)) {
    spec.activation = "swiglu";
    const i64 divisor = one_of({16, 16, 16, 256, 2});  // TMA pairs gate and up in eights.
    spec.dims["N"].multiple_of = divisor;
    wanted.dims["N"] = (wanted.dims["N"] + divisor - 1) / divisor * divisor;
  }
  if (!spec.activation && chance(20)) {
    spec.epilogue = reference::kPlainEpilogue;
    spec.inputs = {{"by_column", {draw_float_type(), {"N"}}},
                   {"r", {draw_float_type(), {"M", "N"}}},
                   {"by_row", {draw_float_type(), {"M", 1}}}};
  }
  if (chance(35)) {
    spec.bias = {draw_float_type()};
    if (chance(30)) spec.bias->shape = {"N"};
  }

  if (!wide && chance(15)) return with_four_bits(spec, wanted);
  if (!wide && chance(15)) return in_parts(spec, wanted);

  // Nothing but TMA can load 16-bit tokens, and it pairs gate and up in eights.
  const bool in_16_bits = !wide && (!spec.activation || spec.dims["N"].multiple_of != 2) && chance(15);
  if (in_16_bits) {
    spec.a.dtype = draw_16_bit_type(), spec.a_scale = {};
    if (chance(40)) spec.b.dtype = spec.a.dtype, spec.b_scale = {};
  }

  Sample sample{Spec(spec).canonical(), wanted.dims, [=] { return make_inputs(spec, wanted); },
                [=](const HostTensors& before, const HostTensors& after) {
                  expect_exact(spec, before, after.at("out"));
                }};
  if (!wide && !spec.accumulate && !spec.activation && chance(30)) add_cast(sample, spec, wanted);
  if (wide) sample.kept_names = {"N"};
  sample.needs_wgmma = in_16_bits;
  if (wide || in_16_bits || chance(80)) sample.for_tma = {"a", "b"};
  if (wide || chance(40)) sample.for_tma.insert("out");
  return sample;
}

}  // namespace jit::test
