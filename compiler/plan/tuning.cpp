#include "compiler/plan/tuning.hpp"

#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <jit/error.hpp>
#include <nlohmann/json.hpp>

#include "compiler/plan/plan_name.hpp"
#include "compiler/spec/node.hpp"
#include "compiler/spec/parsed.hpp"

namespace jit {
namespace {

constexpr int kNewestFormat = 3;
constexpr size_t kMaxChoices = 90'000;
constexpr size_t kMaxChoicesOfSpec = 2'000;

// Such text is shown in messages as it is.
const std::string& plain_string(const Node& node) {
  if (node.string().find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789 +-_=x") != std::string::npos) {
    node.fail("expected a name as `kernjit explain` prints it");
  }
  return node.string();
}

// The last row of the op's range that holds `row`.
i64 end_of_range(const Spec& spec, Target target, i64 row) {
  const Op& op = *spec.parsed().op;
  if (op.rows().constant()) return row;
  const std::vector<i64> limits = op.row_limits(target);
  const auto limit = std::ranges::lower_bound(limits, row);
  return limit == limits.end() ? kMaxElements + 1 : *limit;
}

}  // namespace

Tuning Tuning::read(const std::filesystem::path& file) { return from(Node::read(file)); }

Tuning Tuning::parse(std::string_view text, const std::string& source) {
  return from(Node::parse(text, source));
}

Tuning Tuning::from(const Node& root) {
  root["format"].integer(1, kNewestFormat);
  root.allow_keys({"format", "choices"});
  Tuning tuning;
  for (const Node& choice : root["choices"].items(0, kMaxChoices)) {
    choice.allow_keys({"hash", "target", "first_row", "last_row", "plan"});
    const auto target = static_cast<Target>(choice["target"].word(kTargetNames));
    const i64 first = choice["first_row"].integer(0, kMaxElements);
    const auto last =
        choice["last_row"] ? std::optional(choice["last_row"].integer(first, kMaxElements)) : std::nullopt;
    tuning.put({plain_string(choice["hash"]), target}, {first, last, plain_string(choice["plan"])});
  }
  return tuning;
}

// Each choice has a line, for diffs, which is a layout that the JSON library lacks.
std::string Tuning::json() const {
  std::vector<std::string> lines;
  for (const auto& [key, choices] : choices_) {
    for (const Choice& choice : choices) {
      nlohmann::ordered_json line = {
          {"hash", key.first}, {"target", name_of(key.second)}, {"first_row", choice.first_row}};
      if (choice.last_row) line["last_row"] = *choice.last_row;
      line["plan"] = choice.plan;
      lines.push_back("  " + line.dump());
    }
  }
  return fmt::format("{{\"format\": {}, \"choices\": [\n{}\n]}}\n", kNewestFormat, fmt::join(lines, ",\n"));
}

size_t Tuning::size() const {
  size_t count = 0;
  for (const auto& [key, choices] : choices_) count += choices.size();
  return count;
}

std::span<const Tuning::Choice> Tuning::choices_for(const Spec& spec, Target target) const {
  const auto found = choices_.find({spec.hash(), target});
  return found == choices_.end() ? std::span<const Choice>() : found->second;
}

std::vector<i64> Tuning::row_limits(const Spec& spec, Target target) const {
  std::vector<i64> limits;
  for (const Choice& choice : choices_for(spec, target)) {
    if (choice.first_row > 0) limits.push_back(choice.first_row - 1);
    if (choice.last_row) limits.push_back(*choice.last_row);
  }
  return limits;
}

std::string Tuning::choice(const Spec& spec, Target target, RowRange rows) const {
  for (const Choice& choice : choices_for(spec, target) | std::views::reverse) {
    if (rows.min < choice.first_row) continue;
    if (rows.min <= (choice.last_row ? *choice.last_row : end_of_range(spec, target, choice.first_row)))
      return choice.plan;
  }
  return "";
}

void Tuning::choose(const Spec& spec, Target target, RowRange rows, std::string plan) {
  const bool to_the_end = rows.max == end_of_range(spec, target, rows.min);
  put({spec.hash(), target},
      {rows.min, to_the_end ? std::nullopt : std::optional(rows.max), std::move(plan)});
}

void Tuning::put(const Key& key, Choice choice) {
  std::vector<Choice>& choices = choices_[key];
  if (choices.size() >= kMaxChoicesOfSpec)
    throw InputError(
        fmt::format("the tuning has more than {} choices for the spec {}", kMaxChoicesOfSpec, key.first));
  std::erase_if(choices, [&](const Choice& old) {
    return old.first_row == choice.first_row && old.last_row == choice.last_row;
  });
  choice.plan = chosen_settings(choice.plan);
  choices.push_back(std::move(choice));
}

void Tuning::fill_from(Tuning other) {
  for (auto& [key, choices] : choices_) {
    for (Choice& choice : choices) other.put(key, std::move(choice));
  }
  *this = std::move(other);
}

void Tuning::forget(const std::string& hash, Target target) { choices_.erase({hash, target}); }

}  // namespace jit
