#include "compiler/tuning.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/spec/node.hpp"

namespace jit {
namespace {

constexpr int kFormat = 1;
constexpr size_t kMaxChoices = 90'000;

// Such text goes back into JSON with no escaping.
const std::string& plain_string(const Node& node) {
  if (node.string().find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789 +-_=x") != std::string::npos) {
    node.fail("expected a name as `kernjit explain` prints it");
  }
  return node.string();
}

}  // namespace

Tuning Tuning::read(const std::filesystem::path& file) { return from(Node::read(file)); }

Tuning Tuning::parse(std::string_view text, const std::string& source) {
  return from(Node::parse(text, source));
}

Tuning Tuning::from(const Node& root) {
  root["format"].integer(1, kFormat);
  root.allow_keys({"format", "choices"});
  Tuning tuning;
  for (const Node& choice : root["choices"].items(0, kMaxChoices)) {
    choice.allow_keys({"hash", "target", "first_row", "plan"});
    const auto target = static_cast<Target>(choice["target"].word(kTargetNames));
    tuning.choices_[{plain_string(choice["hash"]), target, choice["first_row"].integer(0, kMaxElements)}] =
        plain_string(choice["plan"]);
  }
  return tuning;
}

std::string Tuning::json() const {
  std::vector<std::string> lines;
  for (const auto& [key, plan] : choices_) {
    const auto& [hash, target, first_row] = key;
    lines.push_back(fmt::format(R"(  {{"hash": "{}", "target": "{}", "first_row": {}, "plan": "{}"}})", hash,
                                name_of(target), first_row, plan));
  }
  return fmt::format("{{\"format\": {}, \"choices\": [\n{}\n]}}\n", kFormat, fmt::join(lines, ",\n"));
}

std::string Tuning::choice(const Spec& spec, Target target, RowRange rows) const {
  const auto found = choices_.find({spec.hash(), target, rows.min});
  return found == choices_.end() ? "" : found->second;
}

void Tuning::choose(const Spec& spec, Target target, RowRange rows, std::string plan) {
  choices_[{spec.hash(), target, rows.min}] = std::move(plan);
}

void Tuning::forget(const std::string& hash, Target target) {
  choices_.erase(choices_.lower_bound({hash, target, 0}), choices_.upper_bound({hash, target, kMaxElements}));
}

}  // namespace jit
