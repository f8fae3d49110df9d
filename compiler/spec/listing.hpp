#pragma once

#include <optional>
#include <string_view>
#include <vector>

// A manifest as kernjit writes it, with one spec on each line:
//
//   kHead SPEC (kBetween SPEC)* " "* kTail
namespace jit::listing {

inline constexpr std::string_view kHead = "{\"kernels\": [\n  ", kBetween = ",\n  ", kTail = "\n]}\n";

// Views into the text, or nothing if that is laid out in another way. The specs are not checked.
std::optional<std::vector<std::string_view>> specs_in(std::string_view text);

}  // namespace jit::listing
