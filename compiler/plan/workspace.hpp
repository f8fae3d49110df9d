#pragma once

#include <span>
#include <vector>

#include "compiler/spec/operand.hpp"

namespace jit {

// A tensor in the workspace, from SpecReader::temporary. Kernels see it as a further operand.
struct Temporary {
  Operand tensor;
  // With this it takes no room, but begins this many bytes into the last temporary that does.
  std::optional<i64> inside = {};
};

// What the launches of an op keep in the caller's workspace.
struct Workspace {
  size_t scratch_bytes = 0;  // At its start, where kernels reach them as `workspace`. A multiple of 16.
  std::vector<Temporary> temporaries;  // They follow.

  // Of the temporary at `place`. One past the last gives the size of the whole.
  size_t offset(size_t place, std::span<const i64> dims) const;
  size_t bytes(std::span<const i64> dims) const { return offset(temporaries.size(), dims); }
  // Within the bounds of the dimensions. Nothing if it follows one that has none.
  std::optional<size_t> most_bytes(std::span<const Dim> dims) const;
};

}  // namespace jit
