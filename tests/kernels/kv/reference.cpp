#include "tests/kernels/kv/reference.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include <fmt/format.h>

namespace jit::test {
namespace {

using Values = std::map<std::string, std::vector<double>>;

constexpr double kFloatError = 0x1p-20;  // A few roundings of float32, and an approximate square root.

struct Interval {
  double low = NAN, high = NAN;  // Left as they are, the element must not be written.
};

Values decode(const tools::HostTensors& tensors) {
  Values values;
  for (const auto& [name, tensor] : tensors) values[name] = values_of(tensor);
  return values;
}

int axis_of(const KvCase& c, int j) {
  if (c.sections.empty()) return 0;
  if (c.interleaved) return j < 3 * c.sections[j % 3] ? j % 3 : 0;
  int axis = 0;
  for (; j >= c.sections[axis]; ++axis) j -= c.sections[axis];
  return axis;
}

// One head after norm and RoPE, rounded to the input's dtype.
std::vector<Interval> transformed(const KvCase& c, const Values& in, const std::string& part, int token,
                                  int head) {
  const int size = c.channels_of(part);
  const auto first =
      in.at(part).begin() + (std::int64_t{token} * (part == "q" ? c.q_heads : c.heads) + head) * size;
  std::vector<double> x(first, first + size);
  std::vector<double> error(size);
  if (const auto weights = in.find(part + "_weight"); weights != in.end()) {
    const auto [begin, end] = c.norm.value();
    double squares = 0;
    for (int i = begin; i < end; ++i) squares += x[i] * x[i];
    for (int i = begin; i < end; ++i) {
      x[i] *=
          (weights->second[i - begin] + (c.one_plus ? 1 : 0)) / std::sqrt(squares / (end - begin) + c.eps);
      error[i] = std::abs(x[i]) * kFloatError;
    }
  }
  const int pairs =
      c.rope && (part == "k" || (part == "q" && !c.rope_k_only)) ? (c.rope->end - c.rope->begin) / 2 : 0;
  const std::vector<double>* table = pairs != 0 ? &in.at("cos_sin") : nullptr;
  for (int j = 0; j < pairs; ++j) {
    const auto position = static_cast<size_t>(in.at("positions")[axis_of(c, j) * c.tokens + token]);
    const double cos = table->at(position * 2 * pairs + j);
    const double sin = table->at(position * 2 * pairs + pairs + j);
    const int a = c.rope.value().begin + (c.gptj ? 2 * j : j);
    const int b = a + (c.gptj ? 1 : pairs);
    error[a] = (std::abs(x[a] * cos) + std::abs(x[b] * sin)) * kFloatError;
    error[b] = (std::abs(x[b] * cos) + std::abs(x[a] * sin)) * kFloatError;
    std::tie(x[a], x[b]) = std::pair(x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin);
  }
  std::vector<Interval> result(size);
  for (int i = 0; i < size; ++i)
    result[i] = {rounded_to(c.dtype_of(part), x[i] - error[i]),
                 rounded_to(c.dtype_of(part), x[i] + error[i])};
  return result;
}

Interval computed_scale(const KvCase& c, const std::vector<Interval>& head) {
  Interval amax{1e-8F, 1e-8F};
  for (const auto& [low, high] : head) {
    amax = {std::max({amax.low, low, -high}), std::max({amax.high, high, -low})};
  }
  const float largest = c.cache_dtype == DType::e4m3 ? 448 : 57344;
  return {static_cast<float>(amax.low) / largest, static_cast<float>(amax.high) / largest};
}

using Expected = std::map<std::string, std::vector<Interval>>;

void expect_stored(const KvCase& c, const Values& in, const Values& out, const std::string& part, int token,
                   Expected& expected) {
  const auto slot = static_cast<std::int64_t>(in.at("slots")[token]);
  const int size = c.channels_of(part);
  for (int head = 0; head < c.heads; ++head) {
    const std::vector<Interval> values = transformed(c, in, part, token, head);
    float scale = 1;
    if (const std::string name = part + "_scale"; in.contains(name)) {
      const std::int64_t at = c.scale_index(part, slot, head);
      if (out.contains(name)) expected.at(name)[at] = computed_scale(c, values);
      scale = static_cast<float>((out.contains(name) ? out : in).at(name)[at]);
    }
    const auto code = [&](double value) {
      const auto y = static_cast<float>(value);
      return rounded_to(c.cache_dtype, c.divides ? y / scale : y * (1 / scale));
    };
    for (int i = 0; i < size; ++i) {
      const std::int64_t at = c.cache_index(part, slot, head, i);
      expected.at(part + "_cache")[at] = {code(values[i].low), code(values[i].high)};
      const double stored = out.at(part + "_cache")[at];
      if (c.return_kv) expected.at(part + "_out")[(token * c.heads + head) * size + i] = {stored, stored};
    }
  }
}

}  // namespace

testing::AssertionResult is_kv_write_of(const KvCase& c, const tools::HostTensors& inputs,
                                        const tools::HostTensors& outputs) {
  const Values in = decode(inputs);
  const Values out = decode(outputs);
  Expected expected;
  for (const auto& [name, values] : out) expected[name].resize(values.size());
  for (int token = 0; token < c.tokens; ++token) {
    for (int head = 0; head < c.q_heads; ++head) {
      std::ranges::copy(transformed(c, in, "q", token, head),
                        expected.at(c.in_place ? "q" : "q_out").begin() +
                            (std::int64_t{token} * c.q_heads + head) * c.channels);
    }
    if (!c.is_live(in.at("slots")[token])) continue;
    for (const std::string& part : c.cached_parts()) expect_stored(c, in, out, part, token, expected);
  }

  for (const auto& [name, intervals] : expected) {
    const std::vector<double>& got = out.at(name);
    const std::string& before = inputs.at(name).bytes;
    const std::string& after = outputs.at(name).bytes;
    const size_t width = size_of(outputs.at(name).dtype);
    for (size_t i = 0; i < got.size(); ++i) {
      const auto [low, high] = intervals[i];
      const bool right = std::isnan(low) ? after.compare(i * width, width, before, i * width, width) == 0
                                         : low <= got[i] && got[i] <= high;
      if (right) continue;
      return testing::AssertionFailure() << fmt::format(
                 "element {} of {} is {}: expected {}\n{}", i, name, got[i],
                 std::isnan(low) ? "no write" : fmt::format("{} to {}", low, high), c.write_spec());
    }
  }
  return testing::AssertionSuccess();
}

tools::HostTensors kv_gather_of(const KvCase& c, const tools::HostTensors& inputs, const Extents& rows,
                                const std::vector<double>& slots) {
  tools::HostTensors outputs;
  for (const std::string& part : c.cached_parts()) {
    const std::vector<double> codes = values_of(inputs.at(part + "_cache"));
    const std::vector<double> scales =
        inputs.contains(part + "_scale") ? values_of(inputs.at(part + "_scale")) : std::vector<double>{1};
    const int size = c.channels_of(part);
    std::vector<double> values(slots.size() * c.heads * size);
    for (int i = 0; i < std::ssize(values); ++i) {
      if (!c.is_live(slots[i / size / c.heads])) continue;
      const auto slot = static_cast<std::int64_t>(slots[i / size / c.heads]);
      const int head = i / size % c.heads;
      values[i] = static_cast<float>(codes[c.cache_index(part, slot, head, i % size)] *
                                     scales[c.scale_index(part, slot, head)]);
    }
    Extents shape = rows;
    shape.insert(shape.end(), {c.heads, size});
    outputs[part] = tensor_of(c.dtype_of(part), shape, values);
  }
  return outputs;
}

}  // namespace jit::test
