#pragma once

#include "base/formats.hpp"

// The arithmetic of the expression language; compiler/expression/functions.hpp lists it. A function is within
// 2^-10 of its value or 2^-14, whichever is larger, and gives NaN for NaN.
//
// A launch with an expression has these members:
//   evaluate(values)       of K::kValues floats: the op's own value, gate, up, and then the inputs
//   for_each_input(visit)  calls visit(slot, view, Width<w>()); runs of w elements of a row are aligned

template <int kWidth>
struct Width {
  static constexpr int kElements = kWidth;
};

namespace fn {

// On the GPU each of these is one instruction or a few, with no branch: a call would serialize wgmma.
#ifdef __CUDACC__
#define KJ_UNARY(name, instruction, portable)           \
  KJ_FN float name(float a) {                           \
    asm(instruction ".f32 %0, %1;" : "=f"(a) : "f"(a)); \
    return a;                                           \
  }
#define KJ_BINARY(name, instruction, portable)                      \
  KJ_FN float name(float a, float b) {                              \
    asm(instruction ".f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b)); \
    return a;                                                       \
  }
#else
#define KJ_UNARY(name, instruction, portable) \
  KJ_FN float name(float a) { return portable; }
#define KJ_BINARY(name, instruction, portable) \
  KJ_FN float name(float a, float b) { return portable; }
#endif

KJ_UNARY(abs, "abs", __builtin_fabsf(a))
KJ_UNARY(exp2, "ex2.approx.ftz", __builtin_exp2f(a))
KJ_UNARY(log2, "lg2.approx", __builtin_log2f(a))
KJ_UNARY(reciprocal, "rcp.approx.ftz", 1 / a)
KJ_UNARY(sqrt, "sqrt.approx", __builtin_sqrtf(a))
KJ_UNARY(rsqrt, "rsqrt.approx", 1 / __builtin_sqrtf(a))
KJ_UNARY(tanh, "tanh.approx", __builtin_tanhf(a))
KJ_BINARY(divide, "div.full", a / b)
KJ_BINARY(min, "min.NaN", a < b || a != a ? a : b)
KJ_BINARY(max, "max.NaN", a > b || a != a ? a : b)

#undef KJ_UNARY
#undef KJ_BINARY

KJ_FN float negate(float a) { return -a; }
KJ_FN float add(float a, float b) { return a + b; }
KJ_FN float subtract(float a, float b) { return a - b; }
KJ_FN float multiply(float a, float b) { return a * b; }
KJ_FN float less(float a, float b) { return a < b; }
KJ_FN float less_equal(float a, float b) { return a <= b; }
KJ_FN float greater(float a, float b) { return a > b; }
KJ_FN float greater_equal(float a, float b) { return a >= b; }
KJ_FN float equal(float a, float b) { return a == b; }
KJ_FN float not_equal(float a, float b) { return a != b; }

KJ_FN float clamp(float a, float low, float high) { return min(max(a, low), high); }
KJ_FN float where(float condition, float a, float b) { return condition != 0 ? a : b; }
KJ_FN float relu(float a) { return max(a, 0); }

constexpr float kLog2E = 0x1.715476p0f;

KJ_FN float exp(float a) { return exp2(a * kLog2E); }
KJ_FN float log(float a) { return log2(a) * (1 / kLog2E); }
KJ_FN float sigmoid(float a) { return reciprocal(1 + exp2(a * -kLog2E)); }

KJ_FN float silu(float a) {
#ifdef __CUDACC__
  return a * sigmoid(a);
#else
  return a / (1 + __builtin_expf(-a));  // The bits that released specs have.
#endif
}

// (1 + tanh(u)) / 2 as a sigmoid, since tanh.approx is too coarse near -1.
KJ_FN float half_one_plus_tanh(float u) { return reciprocal(1 + exp2(u * (-2 * kLog2E))); }

KJ_FN float gelu_tanh(float a) {
  return a * half_one_plus_tanh(a * fused(a * a, 0.0356774081f, 0.797884561f));
}

// atanh(erf(a / √2)), by a polynomial that takes under half of the error allowed. It turns down past 6.
KJ_FN float normal_as_tanh(float a) {
  const float square = min(a * a, 36);
  return a * fused(square, fused(square, -3.45609015e-4f, 3.69324061e-2f), 0.797709058f);
}

KJ_FN float erf(float a) { return tanh(normal_as_tanh(a * 1.41421356f)); }
KJ_FN float gelu(float a) { return a * half_one_plus_tanh(normal_as_tanh(a)); }

}  // namespace fn
