#pragma once

#include <string_view>

#include <gtest/gtest.h>
#include <jit/error.hpp>

namespace jit::test {

inline testing::AssertionResult holds(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "expected: " << part << "\n  within: " << text;
}

// Whether `action` throws an `Exception` whose message holds `part`.
template <class Exception = InputError, class Action>
testing::AssertionResult refuses(const Action& action, std::string_view part) {
  try {
    action();
  } catch (const Exception& error) {
    return holds(error.what(), part);
  }
  return testing::AssertionFailure() << "nothing was thrown; expected: " << part;
}

}  // namespace jit::test
