#pragma once

#include <string>

#include <cuda.h>

#include "compiler/backend/shared_library.hpp"
#include "compiler/plan/target.hpp"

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

// Loading is no stream work, but while a graph is captured the default mode forbids calls that may allocate.
class RelaxedCapture {
 public:
  RelaxedCapture() { KJ_CUDA(cuThreadExchangeStreamCaptureMode, &mode_); }
  ~RelaxedCapture() { restore_(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  decltype(&cuThreadExchangeStreamCaptureMode) restore_ = KJ_DRIVER(cuThreadExchangeStreamCaptureMode);
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace jit::cuda
