#pragma once

#include <map>

#include <jit/jit.hpp>

#include "tools/kernjit/bench/timing.hpp"
#include "tools/kernjit/bench/workload.hpp"

namespace jit::tools {

// Holds what the first plan writes, and every other plan to it.
class Referee {
 public:
  Referee(Gpu& gpu, const Workload& workload) : gpu_(gpu), workload_(workload) {}

  // Throws if the step's outputs differ from the first one's.
  void check(const Step& step);

 private:
  Buffer copied(const OperandInfo& operand) const;
  Buffer dequantized();
  Tolerance tolerance(DType dtype) const;

  Gpu& gpu_;
  const Workload& workload_;
  Runtime runtime_{{.target = "cuda"}};
  std::map<std::string, Buffer> wanted_;
};

}  // namespace jit::tools
