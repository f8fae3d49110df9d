#include "tools/bench/suite.hpp"
namespace jit::tools {
std::vector<Suite> gemm_suites() { return {}; }
Suite listed_gemms(const GemmList&) { return {}; }
}  // namespace jit::tools
