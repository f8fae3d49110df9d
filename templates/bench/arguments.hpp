#pragma once

// Shared by the benchmark's host code and its helper kernels. A dtype is a jit::DType as a number.
namespace bench {

constexpr int kNormColumns = 8192;

struct Numbers {
  const void* data;
  int dtype;
};

struct Hold {
  int released, gave_up;
  int holding[256];  // By block.
};

struct Sums {
  double error_squared, want_squared;
  unsigned worst_excess;  // The bits of the largest |error| - rtol * |want|; NaN's if there is one.
};

// One side of a product: dense [batch, rows, k] codes, and scales by batch, row block and k block.
struct Factor {
  Numbers codes;
  const float* scales;
  long long rows, block_rows, block_cols, scale_stride[3];
};

}  // namespace bench
