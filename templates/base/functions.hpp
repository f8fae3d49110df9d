#pragma once

#include "base/formats.hpp"

// The arithmetic of the expression language; compiler/expression/functions.hpp lists it. A function is within
// 2^-10 of its value or 2^-14, whichever is larger, and gives NaN for NaN.
//
// A launch with an expression has these members:
//   evaluate(values)       of K::kValues floats: the op's own, such as y, gate and up, and then the inputs
//   kLongExpression        whether it is too long to inline for each of a thread's elements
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
KJ_UNARY(floor, "cvt.rmi.f32", __builtin_floorf(a))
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

// One step of Newton's method on the quick quotient, unless an infinity or a zero spoils that step.
KJ_FN float divide_exactly(float a, float b) {
  const float quick = divide(a, b), refined = fused(fused(-quick, b, a), reciprocal(b), quick);
  return abs(refined) <= kLargest<f32> ? refined : quick;
}

constexpr float kLog2E = 0x1.715476p0f;

KJ_FN float exp(float a) { return exp2(a * kLog2E); }
KJ_FN float log(float a) { return log2(a) * (1 / kLog2E); }
KJ_FN float sigmoid(float a) { return reciprocal(1 + exp2(a * -kLog2E)); }

KJ_FN float silu(float a) { return a * sigmoid(a); }

// GELU is relu(a) less a tail, |a| * Φ(-|a|). A polynomial gives log2 of Φ with under half of the error
// allowed. That takes one special function, where a sigmoid takes two, and they are what an epilogue waits
// for.
KJ_FN float relu_less_tail(float a, float c1, float c2, float c3, float c4) {
  const float t = min(abs(a), 6), half = 0.5f * a;
  const float positive = half + abs(half);  // Unlike relu, NaN for -inf, as in PyTorch.
  return fused(-t, exp2(fused(t, fused(t, fused(t, fused(t, c4, c3), c2), c1), -1)), positive);
}

KJ_FN float gelu(float a) {
  return relu_less_tail(a, -1.14934413f, -0.465787356f, -0.0450167187f, 0.00399750428f);
}
KJ_FN float gelu_tanh(float a) {
  return relu_less_tail(a, -1.14385025f, -0.486490159f, -0.0210109472f, -0.0037304842f);
}

// By a polynomial for atanh(erf(x / √2)), which takes under half of the error allowed. It turns down past 6.
KJ_FN float erf(float a) {
  const float x = a * 1.41421356f, square = min(x * x, 36);
  return tanh(x * fused(square, fused(square, -3.45609015e-4f, 3.69324061e-2f), 0.797709058f));
}

}  // namespace fn
