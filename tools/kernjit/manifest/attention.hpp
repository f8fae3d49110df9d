#pragma once

#include <vector>

#include <nlohmann/json.hpp>

#include "tools/kernjit/manifest/config.hpp"

namespace jit::tools {

// The keys of attention's spec that are no operand's shape, for each kind of layer that a model has. There
// are none if the op cannot do the model's attention.
std::vector<nlohmann::ordered_json> attention_keys(const Config& config);

}  // namespace jit::tools
