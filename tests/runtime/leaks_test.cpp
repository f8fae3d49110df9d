#include <malloc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "tests/support/targets.hpp"
#include "tests/support/tensors.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test {
namespace {

using i64 = std::int64_t;

struct Usage {
  i64 heap = 0, resident = 0, descriptors = 0;
};

Usage usage() {
  const struct mallinfo2 heap = mallinfo2();
  i64 pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return {static_cast<i64>(heap.uordblks + heap.hblkhd), pages * getpagesize(),
          std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {})};
}

class Leaks : public OnEachTarget {};

// A GEMM has the most to set up at a launch: its tensor maps follow the pointers and M.
TEST_P(Leaks, AMillionLaunchesWithChangingPointersAndRowsKeepNothing) {
  constexpr i64 kMostRows = 600, kWarmUp = 20'000, kAll = kWarmUp + 1'000'000;
  constexpr i64 kSpan = 16 * (kAll + kMostRows);
  const Kernel kernel = runtime().get_kernel(R"({"op": "gemm", "out": {"dtype": "bf16"},
      "a": {"dtype": "e4m3", "shape": ["M", 16]}, "a_scale": {"block": "tensor"},
      "b": {"dtype": "e4m3", "shape": [8, 16]}, "b_scale": {"block": "tensor"}})");
  const tools::Buffer ones(kSpan, on_gpu());
  const tools::Buffer out(kSpan, on_gpu());
  const tools::Buffer scale(4, on_gpu());
  ones.fill(0x38);
  out.fill(0);
  scale.write(0, tensor_of(DType::f32, {1}, {1}).bytes);

  // No address comes twice. Now and then there are enough rows for the cpu target to start threads.
  const auto launch = [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      const i64 rows = i % 1000 == 0 ? kMostRows - i / 1000 % 80 : 1 + i % 13;
      kernel({{"a", {ones.data() + 16 * i, DType::e4m3, {rows, 16}}},
              {"b", {ones.data() + 16 * (kAll - i), DType::e4m3, {8, 16}}},
              {"a_scale", {scale.data(), DType::f32, {1}}},
              {"b_scale", {scale.data(), DType::f32, {1}}},
              {"out", {out.data() + 16 * i, DType::bf16, {rows, 8}}}});
    }
    EXPECT_EQ(out.read(16 * (end - 1), 2), tensor_of(DType::bf16, {1}, {16}).bytes);
    return usage();
  };
  const Usage before = launch(0, kWarmUp);
  const Usage after = launch(kWarmUp, kAll);
  // One allocation kept by each launch would be 32 MB. The driver has pools of its own.
  EXPECT_LE(after.heap - before.heap, on_gpu() ? 256 << 10 : 4 << 10);
  EXPECT_LE(after.resident - before.resident, 2 << 20);
  EXPECT_EQ(after.descriptors, before.descriptors);
}

KJ_TEST_ON_EACH_TARGET(Leaks);

}  // namespace
}  // namespace jit::test
