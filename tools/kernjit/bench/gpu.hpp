#pragma once

#include <string>

#include <jit/kernel.hpp>

#include "compiler/emit/emit.hpp"
#include "compiler/spec/extent.hpp"
#include "templates/bench/arguments.hpp"
#include "tools/kernjit/run/buffer.hpp"

struct CUfunc_st;
struct CUmod_st;

namespace jit::tools {

// Elements pass if |error| <= rtol * |want| + atol * rms(want), and the whole if ||error|| <= norm *
// ||want||.
struct Tolerance {
  double rtol = 0, atol = 0, norm = 0;
};

// The kernels of templates/bench/helpers.cuh.
Source helper_source(Target target);

// A stream on the current GPU, and the helper kernels on it.
class Gpu {
 public:
  Gpu();

  Stream stream() const { return stream_; }
  void synchronize() const;

  void fill(const Buffer& buffer, DType dtype, float mean, float deviation);
  void copy(void* to, const void* from, i64 bytes, bool overlap);
  // The unfused layers, on dense bf16 rows whose length is a multiple of 8. They overlap their launches.
  void rms_norm(const Tensor& x, const Tensor& weight, const Tensor& out);
  void swiglu(const Tensor& gate_and_up, const Tensor& out);
  // References for epilogues, on dense bf16 matrices.
  void add(const Tensor& x, const Tensor& y, const Tensor& out);
  void gelu_tanh(const Tensor& x, const Tensor& out);
  void reference_gemm(const bench::Factor& a, const bench::Factor& b, i64 batches, i64 depth,
                      const void* out);
  // Returns the relative error in norm, or throws an Error past the tolerance. It reads `count` dense
  // elements.
  double compare(const Tensor& got, const Tensor& want, i64 count, const Tolerance& tolerance);

  CUfunc_st* function(const std::string& name);

 private:
  template <class... Arguments>
  void launch(const std::string& name, i64 blocks, bool overlap, Arguments... arguments);

  Stream stream_ = nullptr;
  CUmod_st* module_ = nullptr;
  Buffer sums_;
  unsigned long long seed_ = 0;
};

inline bench::Numbers numbers_of(const Tensor& tensor) {
  return {tensor.data, static_cast<int>(tensor.dtype)};
}

}  // namespace jit::tools
