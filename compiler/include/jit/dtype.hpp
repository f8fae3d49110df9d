#pragma once

#include <cstdint>
#include <string_view>

namespace jit {

enum class DType : std::uint8_t { f32, f16, bf16, e4m3, e5m2, i32, i64, u8 };

struct DTypeInfo {
  DType dtype;
  std::string_view name;  // As a spec spells it.
  int bits;
  std::string_view torch_name, safetensors_name;
  std::uint8_t dlpack_code;  // A DLDataTypeCode.
};

// In the order of DType.
inline constexpr DTypeInfo kDTypes[] = {
    {DType::f32, "f32", 32, "float32", "F32", 2},
    {DType::f16, "f16", 16, "float16", "F16", 2},
    {DType::bf16, "bf16", 16, "bfloat16", "BF16", 4},
    {DType::e4m3, "e4m3", 8, "float8_e4m3fn", "F8_E4M3", 10},
    {DType::e5m2, "e5m2", 8, "float8_e5m2", "F8_E5M2", 12},
    {DType::i32, "i32", 32, "int32", "I32", 0},
    {DType::i64, "i64", 64, "int64", "I64", 0},
    {DType::u8, "u8", 8, "uint8", "U8", 1},
};

constexpr const DTypeInfo& info_of(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }
constexpr std::string_view name_of(DType dtype) { return info_of(dtype).name; }
constexpr int size_of(DType dtype) { return info_of(dtype).bits / 8; }

}  // namespace jit
