#pragma once

#include <string>

#include <cuda.h>

#include "compiler/shared_library.hpp"
#include "compiler/target.hpp"

// A driver function, looked up once for each place that names it.
#define KJ_DRIVER(function)                                               \
  ([] {                                                                   \
    static const auto address = KJ_SYMBOL(jit::cuda::driver(), function); \
    return address;                                                       \
  }())

// Calls a driver function, and throws an Error if it fails.
#define KJ_CUDA(function, ...) jit::cuda::check(KJ_DRIVER(function)(__VA_ARGS__), #function)

namespace jit::cuda {

// Loads the driver without initializing it, so that a later fork is harmless.
const SharedLibrary& driver();
void check(CUresult result, const char* function);

// Of the newest CUDA that the driver supports, as 13000 for 13.0.
int driver_version();

// A thread with no context gets that of `stream`, or else the first device's primary context.
CUcontext current_context(CUstream stream = nullptr);
CUdevice current_device(CUstream stream = nullptr);

int attribute(CUdevice device, CUdevice_attribute which);
std::string device_name(CUdevice device);
Target target_of(CUdevice device);

}  // namespace jit::cuda
