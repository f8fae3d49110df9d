#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include <dlpack/dlpack.h>
#include <jit/kernel.hpp>

// DLPack's tensors as ours, for the C API and the Python extension. `name` is for messages.
namespace jit::dlpack {

inline constexpr int kHost = -1;

void* data_of(const DLTensor& raw);
// The GPU's index, or kHost.
int device_of(std::string_view name, const DLTensor& raw);
// Empty if its dtype is no DType.
std::optional<Tensor> tensor_of(std::string_view name, const DLTensor& raw);
[[noreturn]] void refuse_dtype(std::string_view name, std::string_view given);
// Of a workspace, which may have any dtype.
std::size_t bytes_of(const DLTensor& workspace);

// The one device on which all the tensors of a launch must be.
class CommonDevice {
 public:
  void add(std::string_view name, const DLTensor& raw);
  // Refuses a device that the kernel does not run on.
  int index_for(const Kernel& kernel) const;

 private:
  std::string_view first_;
  std::optional<int> index_;
};

}  // namespace jit::dlpack
