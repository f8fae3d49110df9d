#pragma once

#include <string>
#include <vector>

#include "runtime/checkpoint/format.hpp"

namespace jit {

// What a checkpoint's config says of its quantization. Its patterns are Python's, and Python matches them.
struct Declaration {
  struct Group {
    Format format;
    std::vector<std::string> targets;  // Patterns or classes of modules. With none, it is for all.
    bool experts_only = false;
    bool second_guess = false;  // Tools disagree on the config's meaning, and this is not vLLM's reading.
  };

  std::string method;  // Its quant_method, also where the config leaves that out.
  std::vector<Group> groups;
  std::vector<std::string> unquantized;  // Patterns of modules.
  std::string list_key;                  // Where a saved config takes more of them.
  bool transposed_experts = false;       // Experts held as [E, K, N] are in FP8, as only kernjit saves them.
};

// The object that declares a model's quantization: in config.json, or else ModelOpt's hf_quant_config.json,
// which may be absent. For a 16-bit model it is config.json's quantization_config, which is not given.
Node find_declaration(const Node& config, const Node& hf_quant_config);

// Refuses what no kernel can run, by its key.
Declaration read_declaration(const Node& node);

}  // namespace jit
