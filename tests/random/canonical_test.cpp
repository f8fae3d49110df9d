#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "compiler/emit/emit.hpp"
#include "compiler/plan/planner.hpp"
#include "tests/random/sample.hpp"

namespace jit::test {
namespace {

using nlohmann::json;

json drawn() {
  const std::string spec = draw_sample().spec;
  draw::note("spec: " + spec);
  return json::parse(spec);
}

std::optional<Spec> if_valid(const json& spec) try {
  return Spec::parse(spec.dump());
} catch (const InputError&) {
  return std::nullopt;
}

// All that a spec makes kernjit do, but for its names and bounds: the operands that a launch must match, and
// the code for a few rows and for many. None of it comes from the canonical form.
std::string meaning_of(const Spec& spec) {
  std::vector<Dim> dims = spec.parsed().dims;
  std::string meaning;
  for (size_t i = 0; i < dims.size(); ++i) {
    dims[i].name = fmt::format("d{}", i);
    meaning += fmt::format("{} divides d{}\n", dims[i].multiple_of, i);
  }
  for (const Operand& operand : spec.parsed().operands) {
    meaning += fmt::format("{} {} [{}] [{}] {} {}\n", operand.name, name_of(operand.dtype),
                           text(operand.shape, dims), text(operand.strides, dims), operand.align,
                           static_cast<int>(operand.access));
  }
  for (const Target target : {Target::cpu, Target::sm_90a}) {
    for (const RowRange rows : {RowRange{0, 8}, {513, 1024}})
      meaning += emit(spec, plan_for(spec, target, rows), target).text;
  }
  return meaning;
}

// The place of each value at any depth.
std::vector<json::json_pointer> places_in(const json& value,
                                          const json::json_pointer& at = json::json_pointer()) {
  std::vector<json::json_pointer> places;
  if (!value.is_structured()) return places;
  for (const auto& [key, member] : value.items()) {
    places.push_back(at / key);
    std::ranges::copy(places_in(member, at / key), std::back_inserter(places));
  }
  return places;
}

// Each differs from `spec` in one place. Words come from the same place in `other`, and from a dtype's
// rivals.
std::vector<json> neighbours_of(const json& spec, const json& other) {
  std::vector<json> neighbours;
  for (const json::json_pointer& place : places_in(spec)) {
    const json& value = spec[place];
    const auto try_out = [&](const json& changed) { neighbours.emplace_back(spec)[place] = changed; };
    if (spec[place.parent_pointer()].is_object())
      neighbours.emplace_back(spec)[place.parent_pointer()].erase(place.back());
    if (value.is_boolean()) try_out(!value.get<bool>());
    if (value.is_number_float()) try_out(std::nextafter(value.get<float>(), 1.0F));
    if (value.is_number_integer()) {
      for (const json& changed : {json(value.get<i64>() + 1), json(value.get<i64>() * 2), json("Other")})
        try_out(changed);
    }
    if (value.is_string()) try_out(draw::one_of({"f32", "f16", "e5m2", "i32", "i64", "M", "Other"}));
  }
  for (const json::json_pointer& place : places_in(other)) {
    if (spec.contains(place.parent_pointer()) && spec[place.parent_pointer()].is_object())
      neighbours.emplace_back(spec)[place] = other[place];
  }
  return neighbours;
}

TEST(RandomForms, ParseBackToThemselves) {
  draw::for_each_seed(500, 1000, [] {
    const Spec spec = Spec::parse(drawn().dump());
    const Spec again = Spec::parse(spec.canonical());
    EXPECT_EQ(again.canonical(), spec.canonical());
    EXPECT_EQ(again.hash(), spec.hash());
    EXPECT_EQ(meaning_of(again), meaning_of(spec));
  });
}

// A runtime finds its kernels by the canonical form, and a cache or a tuning file by the hash.
TEST(RandomForms, ShareAKeyOnlyIfTheyMeanTheSame) {
  draw::for_each_seed(150, 100, [] {
    const json original = drawn();
    json other = drawn();
    while (other["op"] != original["op"]) other = json::parse(draw_sample().spec);
    const Spec spec = Spec::parse(original.dump());
    const std::string meaning = meaning_of(spec);
    for (const json& changed : neighbours_of(original, other)) {
      const std::optional<Spec> neighbour = changed == original ? std::nullopt : if_valid(changed);
      if (!neighbour) continue;
      if (neighbour->hash() == spec.hash()) {
        ASSERT_EQ(meaning_of(*neighbour), meaning) << changed;
      }
      if (neighbour->canonical() != spec.canonical()) continue;
      ASSERT_EQ(neighbour->hash(), spec.hash()) << changed;
      for (size_t i = 0; i < spec.parsed().dims.size(); ++i) {
        const auto said = [i](const Spec& of) {
          const Dim& dim = of.parsed().dims.at(i);
          return std::tuple(dim.name, dim.min, dim.max);
        };
        ASSERT_EQ(said(*neighbour), said(spec)) << changed;
      }
    }
  });
}

// So a name reaches neither source nor, through the key, a path.
TEST(RandomForms, GiveTheSameSourceAndKeyUnderAnyNames) {
  draw::for_each_seed(300, 1000, [] {
    std::string text = drawn().dump();
    const Spec spec = Spec::parse(text);
    int number = 100;  // Counts down, which changes the names' order.
    for (const Dim& dim : spec.parsed().dims) {
      const std::string name = fmt::format("\"{}{}\"", draw::one_of({"_", "d", "kThreads"}), --number);
      for (size_t at = 0; (at = text.find('"' + dim.name + '"')) != std::string::npos;)
        text.replace(at, dim.name.size() + 2, name);
    }
    const Spec renamed = Spec::parse(text);
    EXPECT_EQ(renamed.canonical() == spec.canonical(), spec.parsed().dims.empty());
    EXPECT_EQ(meaning_of(renamed), meaning_of(spec));
    const auto key_of = [](const Spec& of) {
      return cache_key(of, emit(of, plan_for(of, Target::sm_90a, {0, 8}), Target::sm_90a));
    };
    EXPECT_EQ(key_of(renamed), key_of(spec));
    EXPECT_THAT(key_of(renamed), testing::MatchesRegex("[0-9a-f]{32}\\.sm_90a"));
  });
}

// Every other string is a word from a list, and comes out in the list's spelling.
TEST(RandomForms, TakeNoFreeText) {
  draw::for_each_seed(200, 1000, [] {
    const json spec = drawn();
    for (const json::json_pointer& place : places_in(spec)) {
      const auto text = draw::one_of<std::string>(
          {"\n#error", "*/", "\"", "\\", "/../x", ",=1", ";", "{}", "%n", std::string("\0x", 2), "\u202e"});
      const auto spoil = [&](const std::string& word) {
        return draw::chance(50) ? word + text : text + word;
      };
      json changed = spec;
      if (spec[place].is_string()) {
        changed[place] = spoil(spec[place]);
        EXPECT_FALSE(if_valid(changed)) << changed;
      }
      if (spec[place.parent_pointer()].is_object()) {
        (changed = spec)[place.parent_pointer()][spoil(place.back())] = spec[place];
        EXPECT_FALSE(if_valid(changed)) << changed;
      }
    }
  });
}

}  // namespace
}  // namespace jit::test
