# Precompiled headers, for the sanitizers' builds, which they make three times as fast with Clang. GCC gains
# little from them, and clang-tidy cannot read GCC's.

set(common <algorithm> <filesystem> <functional> <map> <ranges> <set> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)
set(planning compiler/plan/op.hpp compiler/spec/parsed.hpp)
target_precompile_headers(kernjit_cache PRIVATE ${common})
target_precompile_headers(kernjit_core PRIVATE ${common} ${planning})
target_precompile_headers(kernjit_tools PRIVATE ${common} ${planning} <jit/jit.hpp> <random>)
if(TARGET kernjit_tests)
  target_precompile_headers(kernjit_tests PRIVATE ${common} ${planning} <jit/jit.hpp> <random> <gmock/gmock.h>)
endif()
