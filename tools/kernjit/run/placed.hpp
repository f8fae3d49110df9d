#pragma once

#include <jit/spec.hpp>
#include <jit/tensor.hpp>

#include "tools/kernjit/io/safetensors.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::tools {

// An operand in memory as its spec has it: strided, aligned no better than promised, and with guard bytes
// between and round the elements. Those read as NaN, so a stray load shows too.
class PlacedTensor {
 public:
  // `dense` holds the elements in row-major order.
  PlacedTensor(OperandInfo info, std::string_view dense, bool on_gpu);

  Argument argument() const;
  // Throws an Error if a guard byte has changed.
  HostTensor collect() const;

 private:
  template <class Visit>
  void for_each_run(Visit visit) const;

  OperandInfo info_;
  Buffer buffer_;
  size_t start_;
};

}  // namespace jit::tools
