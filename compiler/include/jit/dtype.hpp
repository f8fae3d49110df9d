#pragma once

#include <cstdint>
#include <string_view>

namespace jit {

enum class DType : std::uint8_t { f32, f16, bf16, e4m3, e5m2, i32, i64 };

// As a spec spells it.
constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"f32", "f16", "bf16", "e4m3", "e5m2", "i32", "i64"};
  return kNames[static_cast<int>(dtype)];
}

constexpr int size_of(DType dtype) {
  constexpr int kBytes[] = {4, 2, 2, 1, 1, 4, 8};
  return kBytes[static_cast<int>(dtype)];
}

}  // namespace jit
