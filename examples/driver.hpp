#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <new>
#include <string>

#include <jit/jit.hpp>

// A real program links CUDA. The examples have to start on hosts without it, so they open the driver by name.
template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  if (function == nullptr || function(arguments...) != 0) throw jit::Error(std::string(name) + " failed");
}

// Memory that both the host and the kernels can reach, aligned to 256. It is never freed.
inline void* shared_memory(std::size_t bytes, bool on_gpu) {
  constexpr unsigned kAttachGlobal = 1;
  if (!on_gpu) return operator new(bytes, std::align_val_t{256});
  void* data = nullptr;
  call_driver("cuMemAllocManaged", &data, bytes + 1, kAttachGlobal);  // It refuses 0 bytes.
  return data;
}
