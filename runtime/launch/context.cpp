#include "runtime/launch/context.hpp"

#include <map>
#include <memory>
#include <mutex>

#include "compiler/plan/plan_limits.hpp"
#include "runtime/launch/driver.hpp"

namespace jit::cuda {
namespace {

constexpr size_t kTableBytes = kCounterPairs * kCounterPairBytes;
constexpr int kFirstWithGreenContexts = 12040;

int sms_of(CUcontext context) {
  if (driver_version() < kFirstWithGreenContexts)
    return attribute(current_device(), CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  CUdevResource resource{};
  KJ_CUDA(cuCtxGetDevResource, context, &resource, CU_DEV_RESOURCE_TYPE_SM);
  return static_cast<int>(resource.sm.smCount);
}

}  // namespace

Context::Context(CUcontext context) {
  const RelaxedCapture relaxed;
  KJ_CUDA(cuCtxPushCurrent, context);
  const std::shared_ptr<CUcontext> pushed(&context, KJ_DRIVER(cuCtxPopCurrent));
  sms_ = sms_of(context);
  KJ_CUDA(cuMemAlloc, &counters_, kTableBytes);
  CUstream stream = nullptr;  // Of our own, since the caller's may be capturing.
  KJ_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  KJ_CUDA(cuMemsetD8Async, counters_, 0, kTableBytes, stream);
  KJ_CUDA(cuStreamSynchronize, stream);
  KJ_CUDA(cuStreamDestroy, stream);
}

// By id, since a new context may get the address of a destroyed one.
Context& Context::of(CUstream stream) {
  CUcontext context = nullptr;
  unsigned long long id = 0;
  KJ_CUDA(cuStreamGetCtx, stream, &context);
  KJ_CUDA(cuCtxGetId, context, &id);
  thread_local std::pair<unsigned long long, Context*> last;
  if (last.second == nullptr || last.first != id) {
    static std::mutex mutex;
    static auto& all = *new std::map<unsigned long long, Context>;  // Threads may launch during exit.
    const std::scoped_lock lock(mutex);
    last = {id, &all.try_emplace(id, context).first->second};
  }
  return *last.second;
}

}  // namespace jit::cuda
