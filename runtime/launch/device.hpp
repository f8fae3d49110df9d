#pragma once

#include <map>
#include <mutex>

#include "runtime/launch/driver.hpp"

namespace jit::cuda {

// Makes a GPU current for a scope, unless it already is or `index` is negative.
class OnDevice {
 public:
  explicit OnDevice(int index) {
    CUdevice current = 0;
    if (index < 0 || (KJ_DRIVER(cuCtxGetDevice)(&current) == CUDA_SUCCESS && current == index)) return;
    const auto pop = KJ_DRIVER(cuCtxPopCurrent);
    KJ_CUDA(cuCtxPushCurrent, primary_context(index));
    pop_ = pop;
  }
  ~OnDevice() {
    CUcontext popped = nullptr;
    if (pop_ != nullptr) pop_(&popped);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  // The one that PyTorch uses.
  static CUcontext primary_context(int index) {
    static std::mutex mutex;
    static std::map<int, CUcontext> contexts;
    const std::scoped_lock lock(mutex);
    CUcontext& context = contexts[index];
    if (context == nullptr) {
      KJ_CUDA(cuInit, 0);
      KJ_CUDA(cuDevicePrimaryCtxRetain, &context, index);
    }
    return context;
  }

  decltype(&cuCtxPopCurrent) pop_ = nullptr;
};

}  // namespace jit::cuda
