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

// `pattern` with each of `count` numbers from `first` on.
std::string listed(fmt::format_string<int&> pattern, int first, int count) {
  std::vector<std::string> items;
  for (int i = first; i < first + count; ++i) items.push_back(fmt::format(pattern, i));
  return fmt::to_string(fmt::join(items, ", "));
}

// The numbers are those of the asm statement's operands.
std::string wgmma_text(const member::Mma& mma, int sums, int left, int right, std::string_view add) {
  const std::string lefts =
      mma.left_in_registers ? '{' + listed("%{}", left, 4) + '}' : listed("%{}", left, 1);
  return fmt::format("wgmma.mma_async.sync.aligned.m64n{}k{}.f32.{}.{} {{{}}}, {}, %{}, {}, 1, 1{};",
                     mma.wgmma_columns, depth_of(mma), name_of(mma.left), name_of(mma.right),
                     listed("%{}", sums, mma.wgmma_columns / 2), lefts, right, add, transpositions(mma));
}

std::string wgmma(std::string_view name, const member::Mma& mma) {
  const bool held = mma.left_in_registers;
  const int count = mma.wgmma_columns / 2, right = count + (held ? 4 : 1);
  return fmt::format(R"(KJ_FN static void {}(float* d, {} left, u64 right, bool add) {{
    asm volatile("{{.reg .pred p; setp.ne.b32 p, %{}, 0; {}}}"
                 : {}
                 : {}, "l"(right), "r"(int(add)));
  }})",
                     name, held ? "const u32*" : "u64", right + 1, wgmma_text(mma, 0, count, right, "p"),
                     listed(R"("+f"(d[{}]))", 0, count),
                     held ? listed(R"("r"(left[{}]))", 0, 4) : R"("l"(left))");
}

std::string group_statement(const member::MmaGroup& group, int spared) {
  member::Mma mma = group.mma;
  mma.wgmma_columns -= 8 * spared;
  const int sums = mma.wgmma_columns / 2, left = group.mma_tiles * sums;
  const int lefts = group.mma_tiles * group.instructions, right = left + lefts;
  std::string text;
  std::vector<std::string> registers;
  for (int tile = 0; tile < group.mma_tiles; ++tile) {
    registers.push_back(listed(R"("+f"(d[{}]))", tile * group.mma.wgmma_columns / 2, sums));
    for (int i = 0; i < group.instructions; ++i)
      text +=
          wgmma_text(mma, tile * sums, left + tile * group.instructions + i, right + i, i == 0 ? "p" : "1");
  }
  return fmt::format(R"(asm volatile("{{.reg .pred p; setp.ne.b32 p, %{}, 0; {}}}"
                 : {}
                 : {}, {}, "r"(int(add)));)",
                     right + group.instructions, text, fmt::join(registers, ", "),
                     listed(R"("l"(left[{}]))", 0, lefts),
                     listed(R"("l"(right[{}]))", 0, group.instructions));
}

}  // namespace

std::string mma_function(std::string_view name, const member::Mma& mma) {
  return mma.wgmma_columns == 0 ? mma_sync(name, mma) : wgmma(name, mma);
}

std::string mma_function(std::string_view name, const member::MmaGroup& group) {
  std::string body;
  for (int spared = 0; spared <= group.spare_eights; ++spared)
    body += fmt::format("    if constexpr (kSpared == {}) {}\n", spared, group_statement(group, spared));
  return fmt::format(R"(template <int kSpared>
  KJ_FN static void {}(float* d, const u64 (&left)[{}], const u64 (&right)[{}], bool add) {{
{}  }})",
                     name, group.mma_tiles * group.instructions, group.instructions, body);
}

}  // namespace jit
