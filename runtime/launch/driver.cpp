#include "runtime/launch/driver.hpp"

#include <fmt/format.h>
#include <jit/error.hpp>

namespace jit::cuda {

const SharedLibrary& driver() {
  static const SharedLibrary library({"libcuda.so.1"},
                                     "no NVIDIA driver was found; the target cpu needs none");
  return library;
}

void check(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* meaning = nullptr;
  KJ_DRIVER(cuGetErrorName)(result, &name);
  KJ_DRIVER(cuGetErrorString)(result, &meaning);
  if (name == nullptr) throw Error(fmt::format("{} failed with code {}", function, static_cast<int>(result)));
  throw Error(fmt::format("{} failed: {} ({})", function, meaning, name));
}

int driver_version() {
  int version = 0;
  KJ_CUDA(cuDriverGetVersion, &version);
  return version;
}

CUcontext current_context(CUstream stream) {
  CUcontext context = nullptr;
  if (KJ_DRIVER(cuCtxGetCurrent)(&context) == CUDA_SUCCESS && context != nullptr) return context;

  KJ_CUDA(cuInit, 0);
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    KJ_CUDA(cuStreamGetCtx, stream, &context);
  } else {
    CUdevice first = 0;
    KJ_CUDA(cuDeviceGet, &first, 0);
    KJ_CUDA(cuDevicePrimaryCtxRetain, &context, first);
  }
  KJ_CUDA(cuCtxSetCurrent, context);
  return context;
}

CUdevice current_device(CUstream stream) {
  CUdevice device = 0;
  if (KJ_DRIVER(cuCtxGetDevice)(&device) != CUDA_SUCCESS) {
    current_context(stream);
    KJ_CUDA(cuCtxGetDevice, &device);
  }
  return device;
}

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  KJ_CUDA(cuDeviceGetAttribute, &value, which, device);
  return value;
}

std::string device_name(CUdevice device) {
  char name[256] = {};
  KJ_CUDA(cuDeviceGetName, name, sizeof name - 1, device);
  return name;
}

Target target_of(CUdevice device) {
  const int major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (major == 8 && minor == 9) return Target::sm_89;
  if (major == 9 && minor == 0) return Target::sm_90a;
  if (major == 10) return Target::sm_100;
  if (major == 12) return Target::sm_120;
  throw Error(fmt::format("{} has compute capability {}.{}; kernjit needs 8.9, 9.0, 10.x or 12.x",
                          device_name(device), major, minor));
}

}  // namespace jit::cuda
