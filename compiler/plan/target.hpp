#pragma once

#include <cstdint>
#include <string_view>

#include "compiler/spec/words.hpp"

namespace jit {

enum class Target : std::uint8_t { cpu, sm_89, sm_90a, sm_100, sm_120 };

inline const Words kTargetNames = {"cpu", "sm_89", "sm_90a", "sm_100", "sm_120"};

inline std::string_view name_of(Target target) { return kTargetNames[static_cast<size_t>(target)]; }

// Whether a kernel can start while its predecessor on the stream finishes.
constexpr bool has_dependent_launch(Target target) { return target >= Target::sm_90a; }

// Plans are scored for an H100's SMs, and are correct on any number.
inline constexpr int kPlannedSms = 132;

}  // namespace jit
