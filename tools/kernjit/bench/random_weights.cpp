#include "tools/kernjit/bench/random_weights.hpp"

#include <bit>
#include <cmath>
#include <cstring>

#include <jit/ops.hpp>

#include "compiler/ops/moe/moe.hpp"
#include "compiler/spec/parsed.hpp"

namespace jit::tools {
namespace {

std::uint64_t mixed(std::uint64_t bits) {
  for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
  return bits ^ bits >> 32;
}

// For a positive scale that the type holds as a normal number. u8 is an exponent alone.
std::uint32_t bits_in(DType dtype, float scale) {
  const auto bits = std::bit_cast<std::uint32_t>(scale);
  if (dtype == DType::f16) return (bits >> 13) - ((127 - 15) << 10);
  if (dtype == DType::e4m3) return (bits >> 20) - ((127 - 7) << 3);
  return dtype == DType::u8 ? bits >> 23 : bits >> (32 - info_of(dtype).bits);
}

// Element i is `make(i)`, cut to `bytes`.
HostTensor filled(DType dtype, std::vector<i64> shape, i64 count, int bytes, const auto& make) {
  std::string memory(count * bytes, 0);
  for (i64 i = 0; i < count; ++i) {
    const std::uint64_t bits = make(i);
    std::memcpy(&memory[i * bytes], &bits, bytes);
  }
  return {dtype, std::move(shape), std::move(memory)};
}

}  // namespace

RandomWeights::RandomWeights(Packing packing)
    : packing_(std::move(packing)), shape_(evaluate(packing_.shape, {})) {}

std::optional<RandomWeights> RandomWeights::of(const Spec& spec, std::string_view operand) {
  const Op* op = spec.parsed().op.get();
  if (const auto* moe = dynamic_cast<const Moe*>(op)) op = operand == "w1" ? &moe->up : &moe->down;
  const auto* gemm = dynamic_cast<const Gemm*>(op);
  if (gemm == nullptr) return std::nullopt;
  for (const auto& [b, bias] : gemm->weights()) {
    if (b.packed && b.codes.name == operand) return RandomWeights(b.packed->packing);
  }
  return std::nullopt;
}

std::uint64_t RandomWeights::sixteen_codes(i64 index) { return mixed(index + 1); }

float RandomWeights::scale(i64 group) const {
  const std::uint64_t bits = mixed(~group);
  const int exponent = std::max(-3 - std::ilogb(shape_.back()) / 2, -14) + static_cast<int>(bits % 3);
  const auto eighths = static_cast<float>(packing_.scale_dtype == DType::u8 ? 0 : bits >> 61);
  return std::ldexp(1 + eighths / 8, exponent);
}

int RandomWeights::zero(i64 group) const {
  return packing_.has_zeros ? 6 + static_cast<int>(mixed(~group) >> 32 & 3) : 8;
}

HostTensors RandomWeights::pack(Runtime& runtime) const {
  const i64 count = product(packing_.shape).constant().value(), groups = count / packing_.group;
  std::vector<i64> of_codes = shape_, of_groups = shape_;
  of_codes.back() /= 2;
  of_groups.back() /= packing_.group;
  const DType dtype = packing_.scale_dtype;
  const float whole =
      packing_.format->has_tensor_scale ? 0x1p-10F : 1;  // The rest is then within e4m3's range.
  HostTensors tensors;
  tensors["codes"] = filled(DType::u8, of_codes, count / 16, 8, sixteen_codes);
  tensors["scales"] = filled(dtype, of_groups, groups, size_of(dtype),
                             [&](i64 i) { return bits_in(dtype, scale(i) / whole); });
  Pack4Spec spec{std::string(packing_.name()),
                 {DType::u8, {of_codes.begin(), of_codes.end()}},
                 {dtype, {of_groups.begin(), of_groups.end()}}};
  if (packing_.has_zeros) {
    tensors["zeros"] = filled(DType::u8, of_groups, groups, 1, [&](i64 i) { return zero(i); });
    spec.zeros.emplace();
  }
  if (packing_.format->has_tensor_scale) {
    const i64 matrices = shape_.size() == 3 ? shape_[0] : 1;
    tensors["tensor_scale"] =
        filled(DType::f32, {matrices}, matrices, 4, [&](i64) { return bits_in(DType::f32, whole); });
    spec.tensor_scale.emplace();
  }
  return run_spec(runtime, spec, tensors);
}

std::vector<float> RandomWeights::row(i64 index) const {
  constexpr float kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  std::vector<float> values;
  for (i64 at = index * shape_.back(); std::ssize(values) < shape_.back(); at += 16) {
    const float factor = scale(at / packing_.group);
    const int less = zero(at / packing_.group);
    std::uint64_t codes = sixteen_codes(at / 16);
    for (int i = 0; i < 16; ++i, codes >>= 4) {
      const auto code = static_cast<int>(codes & 15);
      values.push_back(factor * (packing_.name() == "int4" ? static_cast<float>(code - less) : kE2m1[code]));
    }
  }
  return values;
}

}  // namespace jit::tools
