#include "tests/kernels/attention/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include <fmt/format.h>

#include "runtime/launch/parallel.hpp"

namespace jit::test {
namespace {

using i64 = std::int64_t;
using Values = std::vector<double>;
using tools::HostTensors;

constexpr double kPromised = 6e-3, kGross = 5e-2;

Values values_or_none(const HostTensors& tensors, const std::string& name) {
  return tensors.contains(name) ? values_of(tensors.at(name)) : Values();
}

// One cache, read through a table of what each code means.
class CacheReader {
 public:
  CacheReader(const AttentionCase& c, const HostTensors& inputs, std::string part, int channels)
      : cache_(c.cache()),
        part_(std::move(part)),
        channels_(channels),
        codes_(inputs.at(part_ + "_cache")),
        scales_(values_or_none(inputs, part_ + "_scale")) {
    const int size = size_of(codes_.dtype);
    HostTensor all{codes_.dtype};
    for (int code = 0; code < 1 << 8 * size; ++code) all.bytes.append(reinterpret_cast<char*>(&code), size);
    meanings_ = values_of(all);
  }

  // As [slots, channels].
  Values gather(const std::vector<i64>& slots, int head) const {
    const int size = size_of(codes_.dtype);
    Values values;
    values.reserve(slots.size() * channels_);
    for (const i64 slot : slots) {
      const double scale = scales_.empty() ? 1 : scales_[cache_.scale_index(part_, slot, head)];
      for (int channel = 0; channel < channels_; ++channel) {
        size_t code = 0;
        std::memcpy(&code, &codes_.bytes[cache_.cache_index(part_, slot, head, channel) * size], size);
        values.push_back(meanings_[code] * scale);
      }
    }
    return values;
  }

 private:
  KvCase cache_;
  std::string part_;
  int channels_;
  const HostTensor& codes_;
  Values scales_, meanings_;
};

// The keys of a sequence that lie in the table and in the cache.
struct Context {
  Values positions;
  std::vector<i64> slots;

  Context(const AttentionCase& c, std::span<const double> blocks, double length) {
    const i64 page = std::max(c.page, 1), count = c.cache().capacity() / page;
    for (i64 j = 0; j < std::ssize(blocks) * page && j < length; ++j) {
      const double block = blocks[j / page];
      if (block < 0 || block >= count) continue;
      positions.push_back(j);
      slots.push_back(static_cast<i64>(block) * page + j % page);
    }
  }
};

// Adds to `out`, and returns the lse.
double attend(const AttentionCase& c, AttentionCase::Variables at, const double* q, double sink,
              const Values& positions, const Values& keys, const Values& values, double* out) {
  const double scale = c.softmax_scale ? *c.softmax_scale : 1 / std::sqrt(c.channels);
  std::vector<std::pair<size_t, double>> logits;
  double largest = sink;
  for (size_t j = 0; j < positions.size(); ++j) {
    at.kv_pos = positions[j];
    if ((c.causal && at.kv_pos > at.q_pos) || (c.window != 0 && at.kv_pos <= at.q_pos - c.window)) continue;
    if (c.mask.value && c.mask.value(at) == 0) continue;
    at.s = scale * std::inner_product(q, q + c.channels, &keys[j * c.channels], 0.0);
    logits.emplace_back(j, c.score.value ? c.score.value(at) : at.s);
    largest = std::max(largest, logits.back().second);
  }
  if (largest == -INFINITY) return largest;
  double total = std::exp(sink - largest);
  for (auto& [j, logit] : logits) total += logit = std::exp(logit - largest);
  for (const auto& [j, weight] : logits) {
    const double share = weight / total, *value = &values[j * c.v_channels];
    for (int i = 0; i < c.v_channels; ++i) out[i] += share * value[i];
  }
  return largest + std::log(total);
}

// Relative, in norm, over `count` elements from `first`. It is NaN if one of `got` is.
double error_of(const Values& got, const Values& want, i64 first, i64 count) {
  double wrong = 0, size = 0;
  for (i64 i = first; i < first + count; ++i) {
    wrong += (got[i] - want[i]) * (got[i] - want[i]);
    size += want[i] * want[i];
  }
  return wrong == 0 ? 0 : std::sqrt(wrong / size);
}

}  // namespace

AttentionReference::AttentionReference(const AttentionCase& c, const HostTensors& inputs)
    : heads_(c.heads()), channels_(c.v_channels) {
  const i64 rows = inputs.at("q").shape[0], columns = inputs.at("block_table").shape[1];
  const Values q = values_of(inputs.at("q")), table = values_of(inputs.at("block_table")),
               lengths = values_of(inputs.at("seq_lens")), starts = values_or_none(inputs, "q_starts"),
               slopes = values_or_none(inputs, "slope"), reaches = values_or_none(inputs, "reach"),
               sinks = c.sinks ? values_of(inputs.at("sinks")) : Values(heads_, -INFINITY);
  for (size_t s = 0; s <= lengths.size(); ++s)
    starts_.push_back(static_cast<i64>(std::clamp<double>(c.has_starts ? starts[s] : s, 0, rows)));
  out_.resize(rows * heads_ * channels_);
  for (i64 row = 0; row < rows; ++row) lse_.insert(lse_.end(), sinks.begin(), sinks.end());

  const CacheReader k_cache(c, inputs, "k", c.channels),
      v_cache(c, inputs, c.latent ? "k" : "v", c.v_channels);
  for (size_t s = 0; s < lengths.size(); ++s) {
    const double length = std::clamp(lengths[s], 0.0, 0x1p30);
    const Context context(c, std::span(table).subspan(s * columns, columns), length);
    for (int kv_head = 0; kv_head < c.kv_heads; ++kv_head) {
      const Values keys = k_cache.gather(context.slots, kv_head),
                   values = v_cache.gather(context.slots, kv_head);
      parallel_for((starts_[s + 1] - starts_[s]) * c.group, usable_cores(), [&](i64 item) {
        const i64 row = starts_[s] + item / c.group, head = kv_head * c.group + item % c.group;
        const i64 at = row * heads_ + head;
        const AttentionCase::Variables variables{.q_pos = length - static_cast<double>(starts_[s + 1] - row),
                                                 .slope = slopes.empty() ? 0 : slopes[head],
                                                 .reach = reaches.empty() ? 0 : reaches[at]};
        lse_[at] = attend(c, variables, &q[at * c.channels], sinks[head], context.positions, keys, values,
                          &out_[at * channels_]);
      });
    }
  }
}

testing::AssertionResult AttentionReference::matches(const HostTensors& outputs) const {
  const auto failure = [](const std::string& text) { return testing::AssertionFailure() << text; };
  const Values out = values_of(outputs.at("out")), lse = values_or_none(outputs, "lse");
  if (out.size() != out_.size()) return failure("out has the wrong size");
  double lse_wrong = 0, lse_size = 0;
  for (i64 at = 0; at < std::ssize(lse_); ++at) {
    const auto place = [&] { return fmt::format("row {}, head {}", at / heads_, at % heads_); };
    if (const double error = error_of(out, out_, at * channels_, channels_); !(error <= kGross)) {
      return failure(fmt::format("{} is off by {}: it begins with {}, not {}", place(), error,
                                 out[at * channels_], out_[at * channels_]));
    }
    if (lse.empty()) continue;
    const double miss = lse[at] == lse_[at] ? 0 : std::abs(lse[at] - lse_[at]);
    if (!(miss <= kGross))
      return failure(fmt::format("the lse of {} is {}, not {}", place(), lse[at], lse_[at]));
    lse_wrong += miss * miss;
    if (std::isfinite(lse_[at])) lse_size += std::max(lse_[at] * lse_[at], 1.0);
  }
  if (lse_wrong > kPromised * kPromised * lse_size)
    return failure(fmt::format("the lse is off by {} in norm", std::sqrt(lse_wrong / lse_size)));
  const i64 width = heads_ * channels_;
  for (size_t s = 0; s + 1 < starts_.size(); ++s) {
    const double error = error_of(out, out_, starts_[s] * width, (starts_[s + 1] - starts_[s]) * width);
    if (!(error <= kPromised))
      return failure(
          fmt::format("sequence {}, rows {} to {}, is off by {}", s, starts_[s], starts_[s + 1], error));
  }
  return testing::AssertionSuccess();
}

}  // namespace jit::test
