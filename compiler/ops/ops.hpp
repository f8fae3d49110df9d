#pragma once

#include <memory>
#include <string_view>

#include <jit/ops.hpp>

#include "compiler/plan/op.hpp"
#include "compiler/spec/reader.hpp"

namespace jit {

std::unique_ptr<Op> read_quantize(SpecReader& spec);
std::unique_ptr<Op> read_dequantize(SpecReader& spec);
std::unique_ptr<Op> read_clear_rows(SpecReader& spec);
std::unique_ptr<Op> read_gemm(SpecReader& spec);
std::unique_ptr<Op> read_kv_write(SpecReader& spec);
std::unique_ptr<Op> read_kv_gather(SpecReader& spec);
std::unique_ptr<Op> read_amax(SpecReader& spec);
std::unique_ptr<Op> read_delayed_update(SpecReader& spec);
std::unique_ptr<Op> read_moe(SpecReader& spec);
std::unique_ptr<Op> read_route(SpecReader& spec);
std::unique_ptr<Op> read_pack4(SpecReader& spec);
std::unique_ptr<Op> read_attention(SpecReader& spec);

struct OpReader {
  std::string_view name;
  std::string_view keys;
  std::unique_ptr<Op> (*read)(SpecReader&);
};

inline constexpr OpReader kOps[] = {
    {"quantize", QuantizeSpec::kKeys, read_quantize},
    {"dequantize", DequantizeSpec::kKeys, read_dequantize},
    {"gemm", GemmSpec::kKeys, read_gemm},
    {"kv_write", KvWriteSpec::kKeys, read_kv_write},
    {"kv_gather", KvGatherSpec::kKeys, read_kv_gather},
    {"amax", AmaxSpec::kKeys, read_amax},
    {"delayed_update", DelayedUpdateSpec::kKeys, read_delayed_update},
    {"moe", MoeSpec::kKeys, read_moe},
    {"route", RouteSpec::kKeys, read_route},
    {"pack4", Pack4Spec::kKeys, read_pack4},
    {"attention", AttentionSpec::kKeys, read_attention},
    {"clear_rows", ClearRowsSpec::kKeys, read_clear_rows},
};

}  // namespace jit
