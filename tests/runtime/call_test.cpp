#include <jit/call.hpp>

#include <deque>

#include "tests/support/errors.hpp"
#include "tests/support/targets.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test {
namespace {

using enum DType;
using Names = std::vector<std::string>;

class Allocating : public OnEachTarget {
 protected:
  void* take(size_t bytes) { return buffers.emplace_back(bytes, on_gpu()).data(); }

  Tensor filled(const Sizes& shape, size_t count, unsigned char byte) {
    void* data = take(4 * count);
    buffers.back().fill(byte);
    return {data, f32, shape};
  }

  static Kernel quantizer(std::string_view keys) {
    return runtime().get_kernel(R"({"op": "quantize", "x": {"dtype": "f32", "shape": ["M", 8]}, )" +
                                std::string(keys) + '}');
  }

  std::deque<tools::Buffer> buffers;
  Names asked;
  Allocator allocate = [this](const OperandInfo& operand) {
    asked.push_back(operand.name);
    return take(operand.bytes);
  };
};

std::vector<std::int64_t> list(const Sizes& sizes) { return {sizes.begin(), sizes.end()}; }

TEST_P(Allocating, MakesOutputsAndWorkspace) {
  const Kernel kernel = quantizer(R"("recipe": "te_current", "pad_to": 16)");
  const Outputs outputs = call(kernel, {{"x", filled({3, 8}, 24, 0x40)}}, allocate);
  EXPECT_EQ(asked, (Names{"q", "scale", "workspace"}));
  EXPECT_EQ(outputs.size(), 2U);
  EXPECT_EQ(outputs.at("q").dtype, e4m3);
  EXPECT_EQ(list(outputs.at("q").shape), (std::vector<std::int64_t>{3, 16}));
  EXPECT_EQ(outputs.at("q").data, buffers[1].data());
  const std::string row = std::string(8, 0x7e) + std::string(8, 0);
  EXPECT_EQ(buffers[1].read(0, 48), row + row + row);
}

TEST_P(Allocating, LeavesWhatTheCallerGives) {
  const Kernel kernel = quantizer(R"("recipe": "te_current")");
  const LaunchOptions options{take(kernel.workspace_bytes()), kernel.workspace_bytes()};
  const Outputs outputs =
      call(kernel, {{"x", filled({3, 8}, 24, 0)}, {"scale", filled({1}, 1, 0)}}, allocate, nullptr, options);
  EXPECT_EQ(asked, Names{"q"});
  EXPECT_EQ(outputs.size(), 1U);
}

TEST_P(Allocating, GivesANamedStrideTheLeastValueThatFits) {
  const Kernel kernel =
      quantizer(R"("recipe": "fbgemm_row", "q": {"strides": ["S", 1]}, "dims": {"S": {"multiple_of": 32}})");
  const Outputs outputs = call(kernel, {{"x", filled({3, 8}, 24, 0)}}, allocate);
  EXPECT_EQ(list(outputs.at("q").strides), (std::vector<std::int64_t>{32, 1}));
}

TEST_P(Allocating, NeedsNoMemoryForNoRows) {
  const Outputs outputs = call(quantizer(R"("recipe": "fbgemm_row")"), {{"x", {nullptr, f32, {0, 8}}}},
                               [](const OperandInfo&) { return nullptr; });
  EXPECT_EQ(list(outputs.at("q").shape), (std::vector<std::int64_t>{0, 8}));
}

TEST_P(Allocating, RefusesWhatItCannotMake) {
  const Kernel kernel = quantizer(R"("recipe": "fbgemm_row", "norm": {}, "residual": {})");
  const Argument x = {"x", filled({3, 8}, 24, 0)};
  const Argument weight = {"weight", filled({8}, 8, 0)};
  const Argument residual = {"residual", filled({3, 8}, 24, 0)};
  EXPECT_TRUE(refuses([&] { call(kernel, {x, weight}, allocate); }, "residual is not passed"));
  EXPECT_TRUE(refuses([&] { call(kernel, {x, x}, allocate); }, "x is passed twice"));
  EXPECT_EQ(asked, Names());
  EXPECT_TRUE(refuses([&] { call(kernel, {x, weight, residual}, {}); }, "no allocator for q"));
  EXPECT_TRUE(refuses<Error>([&] { call(kernel, {x, weight, residual}, [](auto&) { return nullptr; }); },
                             "no memory for the 24 bytes of q"));

  const Kernel gather = runtime().get_kernel(R"({"op": "kv_gather", "block_table": {"shape": [1, 1]},
    "k_cache": {"dtype": "bf16", "shape": [1, 16, 1, 8]}, "k": {"dtype": "bf16", "shape": [1, "L", 1, 8]}})");
  const std::vector<Argument> given = {{"k_cache", {nullptr, bf16, {1, 16, 1, 8}}},
                                       {"block_table", {nullptr, i32, {1, 1}}},
                                       {"seq_lens", {nullptr, i32, {1}}}};
  EXPECT_TRUE(refuses([&] { call(gather, given, allocate); }, "dimension L: pass k too"));
}

KJ_TEST_ON_EACH_TARGET(Allocating);

}  // namespace
}  // namespace jit::test
