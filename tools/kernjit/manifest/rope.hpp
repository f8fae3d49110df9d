#pragma once

#include <vector>

#include "tools/kernjit/manifest/config.hpp"

namespace jit::tools {

// What a kernel must know of a layer's RoPE. The frequencies and their scaling are all in the table.
struct Rope {
  i64 channels = 0;           // 0 in a layer without RoPE.
  std::vector<i64> sections;  // Of M-RoPE, or none.
  bool interleaved_sections = false;
  bool adjacent_pairs = false;  // As in GPT-J.
};

// One for each type of layer that has settings of its own. `channels` is how many RoPE may turn.
std::vector<Rope> ropes_of(const Config& config, i64 channels);

}  // namespace jit::tools
