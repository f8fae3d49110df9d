#include "tools/kernjit/bench/holder.hpp"

#include <algorithm>

#include "runtime/launch/driver.hpp"

namespace jit::tools {

Holder::Holder(Gpu& gpu, int sms) {
  void* memory = nullptr;
  KJ_CUDA(cuMemAllocHost, &memory, sizeof(bench::Hold));
  state_ = new (memory) bench::Hold{};
  KJ_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  CUfunction hold = gpu.function("hold");
  const int bytes =
      cuda::attribute(cuda::current_device(), CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  KJ_CUDA(cuFuncSetAttribute, hold, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
  i64 most_clocks = 2'000'000'000;
  void* parameters[] = {static_cast<void*>(&memory), &most_clocks};
  KJ_CUDA(cuLaunchKernel, hold, sms, 1, 1, 32, 1, 1, bytes, stream_, parameters, nullptr);
  while (std::count(state_->holding, state_->holding + sms, 0) > 0 && !gave_up()) continue;
}

Holder::~Holder() {
  state_->released = 1;
  KJ_DRIVER(cuStreamSynchronize)(stream_);
  KJ_DRIVER(cuStreamDestroy)(stream_);
  KJ_DRIVER(cuMemFreeHost)(const_cast<bench::Hold*>(state_));
}

}  // namespace jit::tools
