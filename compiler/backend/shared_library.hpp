#pragma once

#include <filesystem>
#include <string>
#include <vector>

// The address of a function that a header declares, from a library that is opened on first need.
// The second macro lets the header's own macros rename it first, as cuda.h does with _v2.
#define KJ_SYMBOL(library, function) \
  reinterpret_cast<decltype(&(function))>((library).symbol(KJ_QUOTE(function)))
#define KJ_QUOTE(function) #function

namespace jit {

// Stays loaded for the life of the process.
class SharedLibrary {
 public:
  // Opens the first of `names` that loads. If none does, the Error starts with `lacking`.
  SharedLibrary(const std::vector<std::string>& names, const std::string& lacking);

  std::filesystem::path folder() const;
  void* symbol(const char* name) const;

 private:
  void* handle_ = nullptr;
  std::string name_;
};

}  // namespace jit
