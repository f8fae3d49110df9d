#include "compiler/emit/mma.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit {
namespace {

int depth_of(const member::Mma& mma) { return 32 / size_of(mma.left); }

std::string mma_sync(std::string_view name, const member::Mma& mma) {
  return fmt::format(R"(KJ_FN static void {}(float* d, const u32* left, const u32* right) {{
    asm("mma.sync.aligned.m16n8k{}.row.col.f32.{}.{}.f32 {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
  }})",
                     name, depth_of(mma), name_of(mma.left), name_of(mma.right));
}

// A 16-bit wgmma ends with whether each operand in shared memory is transposed.
std::string transpositions(const member::Mma& mma) {
  if (size_of(mma.left) == 1) return "";
  return fmt::format("{}, {:d}", mma.left_in_registers ? "" : ", 0", mma.right_transposed);
}

std::string wgmma(std::string_view name, const member::Mma& mma) {
  const int count = mma.wgmma_columns / 2;
  std::vector<std::string> places;
  std::vector<std::string> registers;
  for (int i = 0; i < count; ++i) {
    places.push_back(fmt::format("%{}", i));
    registers.push_back(fmt::format(R"("+f"(d[{}]))", i));
  }
  const bool held = mma.left_in_registers;
  const int right = count + (held ? 4 : 1);
  const std::string left = held
                               ? fmt::format("{{%{}, %{}, %{}, %{}}}", count, count + 1, count + 2, count + 3)
                               : fmt::format("%{}", count);
  return fmt::format(R"(KJ_FN static void {}(float* d, {} left, u64 right, bool add) {{
    asm volatile("{{.reg .pred p; setp.ne.b32 p, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}k{}.f32.{}.{} "
                 "{{{}}}, {}, %{}, p, 1, 1{};}}"
                 : {}
                 : {}, "l"(right), "r"(int(add)));
  }})",
                     name, held ? "const u32*" : "u64", right + 1, mma.wgmma_columns, depth_of(mma),
                     name_of(mma.left), name_of(mma.right), fmt::join(places, ", "), left, right,
                     transpositions(mma), fmt::join(registers, ", "),
                     held ? R"("r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]))" : R"("l"(left))");
}

}  // namespace

std::string mma_function(std::string_view name, const member::Mma& mma) {
  return mma.wgmma_columns == 0 ? mma_sync(name, mma) : wgmma(name, mma);
}

}  // namespace jit
