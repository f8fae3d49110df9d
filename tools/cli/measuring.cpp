#include "tools/cli/flags.hpp"

namespace jit::tools {

void add_measuring_commands(CLI::App&, int&) {}

}  // namespace jit::tools
