#pragma once

#include <mutex>
#include <unordered_map>

#include <cuda.h>

namespace jit::cuda {

// What persistent kernels need of a CUDA context. It lasts as long as the process.
class Context {
 public:
  // The first call for a context allocates its counters. Later ones neither allocate nor synchronize.
  static Context& of(CUstream stream);

  // A green context, or a client of MPS, has fewer than the device.
  int sms() const { return sms_; }

  // A 64-bit word of device memory for the next launch on `stream`, which finds it zero and must leave it so.
  // Launches that can run at once get different ones, but copies of a graph share theirs. Null if none is
  // left.
  CUdeviceptr counter_for(CUstream stream);

  explicit Context(CUcontext context);

 private:
  int sms_ = 0;
  CUdeviceptr counters_ = 0;
  std::mutex mutex_;
  size_t taken_ = 0;
  std::unordered_map<unsigned long long, CUdeviceptr> by_stream_;
};

}  // namespace jit::cuda
