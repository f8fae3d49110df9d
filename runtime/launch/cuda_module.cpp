#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

#include <fmt/format.h>

#include "compiler/plan/plan_limits.hpp"
#include "runtime/launch/context.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/launch/module.hpp"

namespace jit {
namespace {

constexpr int kMaxDevices = 64;
constexpr i64 kMaxGrid = (i64{1} << 31) - 1;

void encode(const TensorMap& map, const Binding& binding, CUtensorMap& encoded) {
  const Operand& view = map.view;
  const int bytes = size_of(view.dtype);
  cuuint64_t extents[kMaxMapRank];
  cuuint64_t strides[kMaxMapRank];
  cuuint32_t box[kMaxMapRank];
  for (int axis = 0; axis < view.rank(); ++axis) {  // Innermost first.
    extents[axis] = view.extent(-1 - axis).evaluate(binding.dims());
    strides[axis] = view.stride(-1 - axis).evaluate(binding.dims()) * bytes;
    box[axis] = map.box[view.rank() - 1 - axis];
    if (extents[axis] == 0) {  // The driver refuses these, and no kernel touches an empty tensor.
      encoded = {};
      return;
    }
    if (extents[axis] == 1) strides[axis] = 16;
  }
  if (map.box_rows) box[1] = map.box_rows(static_cast<i64>(extents[1]));
  const cuuint32_t steps[kMaxMapRank] = {1, 1, 1, 1, 1};
  const int span = map.box.back() * bytes;
  const auto swizzle = span == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : span == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : span == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                    : CU_TENSOR_MAP_SWIZZLE_NONE;
  const auto type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  KJ_CUDA(cuTensorMapEncodeTiled, &encoded, type, view.rank(), const_cast<void*>(binding.data(view.index)),
          extents, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

struct LaunchConfig : CUlaunchConfig {
  CUlaunchAttribute storage[3] = {};

  LaunchConfig(const Launch& launch, i64 items, Stream stream, bool overlap)
      : CUlaunchConfig{.gridDimX = static_cast<unsigned>(items * launch.cluster),
                       .gridDimY = 1,
                       .gridDimZ = 1,
                       .blockDimX = static_cast<unsigned>(launch.threads),
                       .blockDimY = 1,
                       .blockDimZ = 1,
                       .sharedMemBytes = static_cast<unsigned>(launch.shared_bytes),
                       .hStream = stream,
                       .attrs = storage} {
    if (launch.cluster > 1) {
      storage[numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      storage[numAttrs++].value.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
      // By default a cluster's blocks go to different SMs, and wait for them if other work holds some.
      storage[numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE;
      storage[numAttrs++].value.clusterSchedulingPolicyPreference =
          CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING;
    }
    if (overlap) {
      storage[numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      storage[numAttrs++].value.programmaticStreamSerializationAllowed = 1;
    }
  }
};

// A CUlibrary belongs to no context, so one module serves every device. Attributes are set for each.
class CudaModule final : public Module {
 public:
  CudaModule(Plan plan, const Source& source, const std::string& cubin)
      : plan_(std::move(plan)), target_(source.target), kernels_(source.symbols.size()) {
    cuda::current_context();
    const cuda::RelaxedCapture relaxed;
    CUlibrary library = nullptr;
    KJ_CUDA(cuLibraryLoadData, &library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    for (size_t i = 0; i < kernels_.size(); ++i) {
      KJ_CUDA(cuLibraryGetKernel, &kernels_[i].handle, library, source.symbols[i].c_str());
    }
  }

  void make_resident() const override {
    for (size_t i = 0; i < kernels_.size(); ++i) prepare(i, cuda::current_device());
  }

  void launch(const Binding& binding, Stream stream, const LaunchOptions& options) const override {
    for (size_t i = 0; i < kernels_.size(); ++i) {
      const Launch& launch = plan_.launches[i];
      const i64 work = work_of(launch, binding);
      if (work == 0) continue;
      const CUdevice device = cuda::current_device(stream);
      cuda::Context* context = launch.persistent ? &cuda::Context::of(stream) : nullptr;
      const Prepared& prepared = kernels_[i].on_device.at(device);
      if (prepared.sms < (context != nullptr ? context->sms() : 1)) prepare(i, device);
      i64 items = std::min<i64>(work, prepared.capacity);
      if (context != nullptr)
        items = std::min<i64>(items, std::max(context->sms() * launch.blocks_per_sm / launch.cluster, 1));
      if (options.max_sms > 0) items = std::min<i64>(items, std::max(options.max_sms / launch.cluster, 1));

      // The driver copies the struct's whole size, padding included.
      CUtensorMap
          arguments[kMaxTensorMaps + ceil_div(sizeof(CUdeviceptr) + Binding::kMaxBytes, sizeof(CUtensorMap))];
      void* rest = arguments + launch.maps.size();
      if (launch.has_counter) {
        const CUdeviceptr counters = context != nullptr && work > items ? context->counters() : 0;
        rest = mempcpy(rest, &counters, sizeof counters);
      }
      binding.write(static_cast<std::byte*>(rest));
      for (size_t map = 0; map < launch.maps.size(); ++map) encode(launch.maps[map], binding, arguments[map]);
      void* parameters[] = {arguments};
      const LaunchConfig config(launch, items, stream, options.overlap && has_dependent_launch(target_));
      KJ_CUDA(cuLaunchKernelEx, &config, reinterpret_cast<CUfunction>(kernels_[i].handle), parameters,
              nullptr);
    }
  }

 private:
  struct Prepared {
    std::atomic<i64> capacity = 0;  // The most work items that a grid takes at once.
    std::atomic<int> sms = 0;       // Of the largest context that it was found in: a green one has few.
  };

  struct Loaded {
    CUkernel handle = nullptr;
    mutable std::array<Prepared, kMaxDevices> on_device = {};
  };

  void prepare(size_t i, CUdevice device) const {
    if (const Target found = cuda::target_of(device); found != target_) {
      throw Error(fmt::format("this kernel is for {}, and the current device is {}", name_of(target_),
                              name_of(found)));
    }
    const Launch& launch = plan_.launches[i];
    const std::scoped_lock lock(prepare_mutex_);
    const cuda::RelaxedCapture relaxed;
    Prepared& prepared = kernels_[i].on_device.at(device);
    if (launch.shared_bytes != 0 && prepared.sms == 0) {
      KJ_CUDA(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes,
              kernels_[i].handle, device);
    }
    CUfunction function = nullptr;  // Asking for it ends lazy loading in this context.
    KJ_CUDA(cuKernelGetFunction, &function, kernels_[i].handle);

    i64 capacity = kMaxGrid / launch.cluster;
    if (launch.persistent && launch.cluster > 1) {  // A cluster needs its SMs in one GPC, which strands some.
      const LaunchConfig config(launch, 1, nullptr, false);
      int clusters = 0;
      KJ_CUDA(cuOccupancyMaxActiveClusters, &clusters, function, &config);
      capacity = std::max(clusters, 1);
    }
    prepared.capacity = std::max<i64>(prepared.capacity, capacity);
    prepared.sms = std::max<int>(prepared.sms, launch.persistent ? cuda::Context::of(nullptr).sms() : 1);
  }

  Plan plan_;
  Target target_;
  std::vector<Loaded> kernels_;
  mutable std::mutex prepare_mutex_;
};

}  // namespace

std::unique_ptr<Module> load_cuda_module(Plan plan, const Source& source, const std::string& cubin) {
  return std::make_unique<CudaModule>(std::move(plan), source, cubin);
}

}  // namespace jit
