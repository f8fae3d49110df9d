#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// RapidCheck behind plain functions, since its templates take long to compile. Values shrink towards `low`,
// false and the first choice.
namespace jit::test::draw {

// Runs `property`, which draws and uses GoogleTest's assertions, once for each seed below `count`, or for
// those of KERNJIT_SEEDS=FIRST-LAST. A failure is reported with its seed, after up to `shrinks` tries at a
// smaller one.
void for_each_seed(int count, int shrinks, const std::function<void()>& property);
// Says what was drawn, for the report. Under KERNJIT_SEEDS it is printed at once, in case of a crash or hang.
void note(const std::string& text);
// Makes this seed the last.
void stop();

std::int64_t between(std::int64_t low, std::int64_t high);  // Both included.
inline bool chance(int percent) { return between(0, 99) >= 100 - percent; }

template <class T>
T one_of(const std::vector<T>& choices) {
  return choices[between(0, std::ssize(choices) - 1)];
}
template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[between(0, std::ssize(choices) - 1)];
}

// From 1 to `most`, and often on or beside the edge of a vector or a tile.
std::int64_t size(std::int64_t most);
// The same, or now and then 0.
inline std::int64_t extent(std::int64_t most) { return chance(2) ? 0 : size(most); }

}  // namespace jit::test::draw
