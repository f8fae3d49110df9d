#pragma once

#include <cuda.h>

namespace jit::cuda {

// What persistent kernels need of a CUDA context. It lasts as long as the process.
class Context {
 public:
  // The first call for a context allocates its counters. Later ones neither allocate nor synchronize.
  static Context& of(CUstream stream);

  // A green context, or a client of MPS, has fewer than the device.
  int sms() const { return sms_; }

  // The table in which each launch claims a counter of its own; see templates/base/cuda/counter.cuh.
  CUdeviceptr counters() const { return counters_; }

  explicit Context(CUcontext context);

 private:
  int sms_ = 0;
  CUdeviceptr counters_ = 0;
};

}  // namespace jit::cuda
