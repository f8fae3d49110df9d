#include "runtime/dlpack.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit::dlpack {
namespace {

std::string device_name(int device) { return device == kHost ? "cpu" : fmt::format("cuda:{}", device); }

}  // namespace

void* data_of(const DLTensor& raw) {
  return raw.data == nullptr ? nullptr : static_cast<std::byte*>(raw.data) + raw.byte_offset;
}

int device_of(std::string_view name, const DLTensor& raw) {
  const auto [type, index] = raw.device;
  if (type == kDLCPU || type == kDLCUDAHost) return kHost;
  if (type == kDLCUDA && index >= 0) return index;
  throw InputError(fmt::format("{} is neither on the cpu nor on a CUDA device", name));
}

std::optional<Tensor> tensor_of(std::string_view name, const DLTensor& raw) {
  const auto rank = static_cast<size_t>(raw.ndim);
  if (rank > Sizes::kMaxRank)
    throw InputError(fmt::format("{} has {} dimensions: expected 0 to {}", name, raw.ndim, Sizes::kMaxRank));
  if (rank != 0 && raw.shape == nullptr)
    throw InputError(fmt::format("the shape of {} is a null pointer", name));
  for (const DTypeInfo& info : kDTypes) {
    if (raw.dtype.code != info.dlpack_code || raw.dtype.bits != info.bits || raw.dtype.lanes != 1) continue;
    return Tensor{data_of(raw), info.dtype, Sizes(std::span(raw.shape, rank)),
                  Sizes(std::span(raw.strides, raw.strides != nullptr ? rank : 0))};
  }
  return std::nullopt;
}

void refuse_dtype(std::string_view name, std::string_view given) {
  std::vector<std::string_view> names;
  for (const DTypeInfo& info : kDTypes) names.push_back(info.name);
  throw InputError(fmt::format("{} is {}: expected {} or {}", name, given,
                               fmt::join(names.begin(), names.end() - 1, ", "), names.back()));
}

size_t bytes_of(const DLTensor& workspace) {
  if (workspace.ndim != 1 || workspace.shape == nullptr || workspace.shape[0] < 0 ||
      (workspace.strides != nullptr && workspace.shape[0] > 1 && workspace.strides[0] != 1))
    throw InputError("the workspace must be a contiguous tensor of rank 1");
  return static_cast<size_t>(workspace.shape[0]) * workspace.dtype.bits * workspace.dtype.lanes / 8;
}

void CommonDevice::add(std::string_view name, const DLTensor& raw) {
  const int index = device_of(name, raw);
  if (!index_) {
    first_ = name;
    index_ = index;
  } else if (index != *index_) {
    throw InputError(
        fmt::format("{} is on {}, and {} is on {}", name, device_name(index), first_, device_name(*index_)));
  }
}

int CommonDevice::index_for(const Kernel& kernel) const {
  if (!index_) throw InputError("no tensors are passed: give each operand under its name");
  if ((*index_ == kHost) != (kernel.target() == "cpu")) {
    throw InputError(fmt::format("{} is on {}, and this kernel is for the target {}", first_,
                                 device_name(*index_), kernel.target()));
  }
  return *index_;
}

}  // namespace jit::dlpack
