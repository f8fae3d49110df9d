#include "tests/random/planned.hpp"

#include <algorithm>
#include <cctype>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/plan/plan_name.hpp"
#include "compiler/plan/planner.hpp"

namespace jit::test {
namespace {

// Such as "swapped" and "split", from the name of a GEMM's plan.
std::vector<std::string> features_of(const std::string& plan) {
  std::vector<std::string> features;
  std::istringstream words(plan);
  std::string word;
  for (const bool gemm = words >> word && word.ends_with("mma"); gemm && words >> word;) {
    if (std::isalpha(word[0]) != 0) features.push_back(word.substr(0, word.find('=')));
  }
  return features;
}

// By way of a feature, or one that few candidates have would hardly ever run.
std::string draw_plan(const std::vector<Candidate>& ranked, int percent_default) {
  if (!draw::chance(100 - percent_default)) return ranked.at(0).name;
  std::map<std::string, std::vector<std::string>> plans_with;
  for (const Candidate& candidate : ranked) {
    plans_with[""].push_back(candidate.name);
    for (const std::string& feature : features_of(candidate.name))
      plans_with[feature].push_back(candidate.name);
  }
  if (plans_with.contains("deferred") && draw::chance(70)) return draw::one_of(plans_with["deferred"]);
  return draw::one_of(std::next(plans_with.begin(), draw::between(0, std::ssize(plans_with) - 1))->second);
}

Spec parsed(const Sample& sample) {
  draw::note(fmt::format("spec: {} at {}", sample.spec, sample.dims));
  return Spec::parse(sample.spec);
}

// Along a stride of 0 the elements are one and the same.
void broadcast(HostTensor& tensor, const Extents& strides) {
  const i64 count = count_of(tensor.shape);
  const int size = size_of(tensor.dtype);
  i64 inner = 1;
  for (size_t axis = strides.size(); axis-- > 0; inner *= tensor.shape[axis]) {
    for (i64 i = 0; strides[axis] == 0 && i < count; ++i) {
      const i64 first = i - i / inner % tensor.shape[axis] * inner;
      if (first != i) std::copy_n(&tensor.bytes[first * size], size, &tensor.bytes[i * size]);
    }
  }
}

}  // namespace

Sample draw_for(Target target) {
  Sample sample = draw_sample();
  while (target != Target::cpu && target != Target::sm_90a && sample.needs_wgmma) sample = draw_sample();
  return sample;
}

Planned::Planned(Target target, Sample drawn, int percent_default)
    : sample(std::move(drawn)), spec(parsed(sample)) {
  std::vector<i64> values;
  for (const Dim& dim : spec.parsed().dims) values.push_back(sample.dims.at(dim.name));
  const i64 rows = spec.parsed().op->rows().evaluate(values);
  const std::vector<RowRange> variants = variants_of(spec, target);
  const RowRange range = variants.at(std::ranges::count_if(variants, [&](auto v) { return v.max < rows; }));
  tuning.choose(spec, target, range, draw_plan(ranked_candidates(spec, target, range), percent_default));
  plan = plan_for(spec, target, range, tuning);
  EXPECT_EQ(chosen_settings(plan.name), tuning.choice(spec, target, range));
  draw::note("plan: " + plan.name);
}

std::set<std::string> Planned::families() const {
  std::set<std::string> found;
  std::string kernel;
  for (const Launch& launch : plan.launches) found.insert(kernel = std::filesystem::path(launch.file).stem());
  for (const std::string& feature : features_of(plan.name)) found.insert(kernel + '+' + feature);
  for (const char* word : {"swiglu", "mxfp4", "int4", "nvfp4", "none"}) {
    if (sample.spec.find(word) != std::string::npos) found.insert(kernel + '+' + word);
  }
  return found;
}

PlacedSample::PlacedSample(const Planned& planned, int least_align, bool on_gpu)
    : before(planned.sample.inputs()) {
  for (OperandInfo info : planned.spec.operands(planned.sample.dims)) {
    const auto given = before.find(info.name);
    HostTensor blank = poisoned(info.dtype, info.shape);
    HostTensor& tensor = given == before.end() && info.access == Access::write ? blank : before.at(info.name);
    if (tensor.shape != info.shape || tensor.dtype != info.dtype)
      throw std::logic_error(info.name + " differs from its spec");
    broadcast(tensor, info.strides);
    info.align = std::max(info.align, least_align);
    const auto placed = tensors.try_emplace(info.name, info, tensor.bytes, on_gpu).first;
    arguments.push_back(placed->second.argument());
  }
}

}  // namespace jit::test
