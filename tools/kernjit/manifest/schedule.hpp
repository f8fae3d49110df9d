#pragma once

#include "tools/kernjit/manifest/config.hpp"

namespace jit::tools {

// Which kinds of layer a model has, in families whose layers differ.
struct Schedule {
  bool rotary_attention = true;
  bool bare_attention = false;  // With neither RoPE nor a norm of q and k.
  bool linear_attention = false;
  bool starts_linear = false;
  bool dense_mlp = true;
};

Schedule schedule_of(const Config& config);

}  // namespace jit::tools
