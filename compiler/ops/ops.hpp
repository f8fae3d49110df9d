#pragma once

#include <memory>
#include <string_view>

#include "compiler/plan/op.hpp"
#include "compiler/spec/reader.hpp"

namespace jit {

std::unique_ptr<Op> read_quantize(SpecReader& spec);
std::unique_ptr<Op> read_dequantize(SpecReader& spec);
std::unique_ptr<Op> read_gemm(SpecReader& spec);
std::unique_ptr<Op> read_kv_write(SpecReader& spec);
std::unique_ptr<Op> read_kv_gather(SpecReader& spec);
std::unique_ptr<Op> read_amax(SpecReader& spec);
std::unique_ptr<Op> read_delayed_update(SpecReader& spec);

struct OpReader {
  std::string_view name;
  std::unique_ptr<Op> (*read)(SpecReader&);
};

inline constexpr OpReader kOps[] = {
    {"quantize", read_quantize},
    {"dequantize", read_dequantize},
    {"gemm", read_gemm},
    {"kv_write", read_kv_write},
    {"kv_gather", read_kv_gather},
    {"amax", read_amax},
    {"delayed_update", read_delayed_update},
};

}  // namespace jit
