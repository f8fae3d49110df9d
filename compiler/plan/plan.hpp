#pragma once

#include <array>
#include <concepts>
#include <functional>
#include <string>
#include <vector>

#include "compiler/plan/members.hpp"
#include "compiler/plan/target.hpp"

namespace jit {

// A TMA descriptor over a view of rank 5 at most, encoded at each launch.
struct TensorMap {
  std::string name;
  Operand view;
  // Elements along each axis. Those of the last make the swizzle span: 32, 64 or 128 bytes.
  std::vector<int> box;
  // For a box whose rows depend on how many the view has. Rows are the axis before the last.
  std::function<i64(i64 rows)> box_rows = {};
};

// For a kernel that each target has: such as "quantize/cuda/quantize_blocks.cuh".
std::string template_file(std::string_view family, std::string_view kernel, Target target);

// One call of a template. The template gets a struct with the members declared here (see emit.cpp).
struct Launch {
  std::string file;   // In templates/. It defines a function named as the file is.
  std::string label;  // Joins the kernel's name, to tell it from others in a profile.

  // The template loops over `work` items with a stride of the grid, which is only fixed at launch.
  Extent work;
  bool runs_when_empty = false;
  int threads = 1;
  int cluster = 1;          // Blocks per item.
  int blocks_per_sm = 0;    // That registers must leave room for; 0 leaves it to the compiler.
  bool persistent = false;  // Launch no more than `blocks_per_sm` on each SM.
  int shared_bytes = 0;     // Dynamic.
  // Its struct has `counters`, the table of a LaunchCounter, by which blocks take the items as they become
  // free. That is null where each has one item at most.
  bool has_counter = false;

  std::vector<TensorMap> maps;
  std::vector<Member> members;

  void constant(std::string name, std::integral auto value) { add(std::move(name), static_cast<i64>(value)); }
  void constant(std::string name, bool value) { add(std::move(name), value); }
  void constant(std::string name, float value) { add(std::move(name), value); }
  void enumerator(std::string name, std::string type, std::string_view value) {
    add(std::move(name), member::Enumerator{std::move(type), std::string(value)});
  }
  void type(std::string name, DType dtype) { add(std::move(name), dtype); }
  void extent(std::string name, const Extent& value) { add(std::move(name), value); }
  void view(std::string name, const Operand& operand) { add(std::move(name), operand); }
  // As templates/base/functions.hpp describes them.
  void formula(const Formula& formula, member::Inputs given);
  void inputs(size_t first_slot, member::Inputs given);
  void add(std::string name, Member::Value value);
};

struct Plan {
  std::string name;
  std::vector<Launch> launches;
  std::vector<std::string> slow_because;  // Empty on the fast path; else the cause and its remedy.
};

}  // namespace jit
