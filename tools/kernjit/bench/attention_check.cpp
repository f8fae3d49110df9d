#include "tools/kernjit/bench/attention_check.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include <fmt/format.h>
#include <jit/error.hpp>

#include "tools/kernjit/bench/e4m3.hpp"

namespace jit::tools {
namespace {

using Values = std::vector<double>;

constexpr double kLimit = 6e-3;

// Of e4m3, bf16 or f32.
void append_values(std::string_view bytes, DType dtype, Values& values) {
  const int size = size_of(dtype);
  for (size_t at = 0; at < bytes.size(); at += size) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &bytes[at], size);
    values.push_back(size == 1 ? from_e4m3(bits) : std::bit_cast<float>(bits << (32 - 8 * size)));
  }
}

Values read(const Workload& workload, const std::string& name, i64 first, i64 count) {
  const DType dtype = workload.tensor(name).dtype;
  Values values;
  append_values(workload.buffer(name).read(first * size_of(dtype), count * size_of(dtype)), dtype, values);
  return values;
}

// One head of a cache, as [tokens, channels] with its scale applied.
Values gather(const Workload& workload, const std::string& part, std::span<const i64> blocks, i64 head) {
  const Tensor cache = workload.tensor(part + "_cache");
  const i64 head_bytes = cache.shape[3] * size_of(cache.dtype);
  const i64 block_bytes = cache.shape[1] * cache.shape[2] * head_bytes;
  Values values;
  for (const i64 block : blocks) {
    const std::string bytes = workload.buffer(part + "_cache").read(block * block_bytes, block_bytes);
    for (i64 at = head * head_bytes; at < block_bytes; at += cache.shape[2] * head_bytes)
      append_values(std::string_view(bytes).substr(at, head_bytes), cache.dtype, values);
  }
  const double scale = workload.has(part + "_scale") ? read(workload, part + "_scale", 0, 1)[0] : 1;
  for (double& value : values) value *= scale;
  return values;
}

// Over the first `count` tokens. Keys and values have as many channels as q.
Values attend(const Values& q, const Values& keys, const Values& values, i64 count) {
  Values weights(count);
  for (i64 j = 0; j < count; ++j)
    weights[j] = std::inner_product(q.begin(), q.end(), &keys[j * q.size()], 0.0) / std::sqrt(q.size());
  const double largest = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - largest);
  const double total = std::reduce(weights.begin(), weights.end());
  Values out(q.size());
  for (i64 j = 0; j < count; ++j) {
    for (size_t c = 0; c < q.size(); ++c) out[c] += weights[j] / total * values[j * q.size() + c];
  }
  return out;
}

}  // namespace

double check_attention(const Workload& workload) {
  const std::vector<i64> lengths = workload.indices("seq_lens");
  const std::vector<i64> table = workload.indices("block_table");
  const Sizes cache = workload.tensor("k_cache").shape;
  const Sizes out = workload.tensor("out").shape;
  const i64 sequences = std::ssize(lengths);
  const i64 queries = out[0] / sequences;
  const i64 group = out[1] / cache[2];

  double errors = 0;
  double squares = 0;
  for (const i64 s :
       std::set<i64>{0, std::ranges::max_element(lengths) - lengths.begin(), sequences / 2, sequences - 1}) {
    const auto blocks =
        std::span(table).subspan(s * table.size() / sequences, ceil_div(lengths[s], cache[1]));
    const i64 kv_head = (s + 5) % cache[2];
    const Values keys = gather(workload, "k", blocks, kv_head);
    const Values values = workload.has("v_cache") ? gather(workload, "v", blocks, kv_head) : keys;
    for (const i64 query : std::set<i64>{queries / 3, queries * 2 / 3, queries - 1}) {
      for (const i64 head : std::set<i64>{0, group / 2, group - 1}) {
        const i64 at = (s * queries + query) * out[1] + kv_head * group + head;
        const Values want = attend(read(workload, "q", at * cache[3], cache[3]), keys, values,
                                   lengths[s] - queries + query + 1);
        for (size_t c = 0; const double got : read(workload, "out", at * out[2], out[2])) {
          errors += (got - want[c]) * (got - want[c]);
          squares += want[c] * want[c];
          ++c;
        }
      }
    }
  }
  const double error = std::sqrt(errors / squares);
  if (error <= kLimit) return error;
  throw Error(fmt::format("wrong output: the error is {:.2e} in norm (limit {:.2e})", error, kLimit));
}

}  // namespace jit::tools
