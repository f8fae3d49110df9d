#pragma once

#include <string>
#include <variant>
#include <vector>

#include "compiler/expression/formula.hpp"

// What a planner can tell a template. compiler/emit/members.cpp writes each as a member of the launch's
// struct.
namespace jit {

struct Member;

namespace member {

struct Enumerator {
  std::string type, value;
};

// A nested struct, which the member returns. Its own members may use the launch's operands and dimensions.
struct Part {
  std::string type;
  std::vector<Member> members;
};

// A function that wraps one instruction of the tensor cores, whose list of registers C++ cannot compute.
// Its operands have 8 or 16 bits, and it takes 32 bytes of their rows.
struct Mma {
  DType left{}, right{};
  int wgmma_columns = 0;           // With none, it is mma.sync.
  bool left_in_registers = false;  // As mma.sync always has it.
  bool right_transposed = false;   // Its rows are summed over. Only for wgmma with 16 bits.
};

// A function that issues a group of wgmmas, whose operands lie in shared memory. Its template argument leaves
// out so many eights of the columns. A group is one asm statement, since many would be slow to compile.
struct MmaGroup {
  Mma mma;
  int mma_tiles = 1;     // Each has its own left operands and sums.
  int instructions = 1;  // Of each.
  int spare_eights = 0;  // The most that a call leaves out.
};

// A function that returns one of these by its number, and by default the first. They have one type and rank.
using Views = std::vector<Operand>;

// A formula's inputs as the kernel sees them. A function visits each, with the width of its aligned runs.
struct Input {
  Operand view;
  int width = 1;
  size_t slot = 0;  // Launch::inputs numbers them.
};
using Inputs = std::vector<Input>;

}  // namespace member

// An Extent and an Operand become functions, since they may depend on named dimensions.
struct Member {
  using Value = std::variant<bool, i64, float, member::Enumerator, DType, Extent, Operand, member::Part,
                             member::Mma, member::MmaGroup, Expression, member::Inputs, member::Views>;

  std::string name;
  Value value;
};

}  // namespace jit
