#pragma once

#include "tests/kernels/quantize/reference.hpp"

namespace jit::test::reference {

// delayed_update as docs/quantize.md defines it.
struct Update {
  DType format = DType::e4m3;
  int margin = 0;
  std::string algorithm = "max";

  tools::HostTensors operator()(const tools::HostTensors& inputs) const;
  std::string spec(const std::string& operands) const;
};

}  // namespace jit::test::reference
