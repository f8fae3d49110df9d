#include "compiler/backend/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <jit/error.hpp>

namespace jit {

SharedLibrary::SharedLibrary(const std::vector<std::string>& names, const std::string& lacking) {
  std::string first_reason;
  for (const std::string& name : names) {
    name_ = name;
    handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (first_reason.empty()) first_reason = dlerror();
  }
  throw Error(lacking + " (" + first_reason + ")");
}

std::filesystem::path SharedLibrary::folder() const {
  const link_map* map = nullptr;
  dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return std::filesystem::path(map->l_name).parent_path();
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw Error(name_ + " is too old: it has no " + name);
  return address;
}

}  // namespace jit
