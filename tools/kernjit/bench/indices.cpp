#include "tools/kernjit/bench/indices.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>

#include "compiler/ops/gemm/gemm.hpp"
#include "compiler/spec/k_groups.hpp"
#include "compiler/spec/parsed.hpp"

namespace jit::tools {
namespace {

class Drawer {
 public:
  Drawer(const Spec& spec, const OperandInfo& operand, std::span<const OperandInfo> all, size_t set)
      : all_(all), name_(operand.name), set_(set), random_(operand.bytes + (name_ == "ids" ? set << 40 : 0)) {
    if (const auto* gemm = dynamic_cast<const Gemm*>(spec.parsed().op.get()))
      group_rows_ = gemm->expected_rows.value_or(group_rows_);
  }

  void fill(std::vector<i64>& values) {
    if (name_ == "group_sizes") {
      // Each row goes to a group at random, and the later groups draw up to three times as many.
      std::discrete_distribution<size_t> group(values.size(), 1, 3, [](double weight) { return weight; });
      const i64 rows = std::min(shape("a")[0], group_rows_ * std::ssize(values));
      for (i64 row = 0; row < rows; ++row) ++values[group(random_)];
    } else if (name_ == "k_ends") {
      // Equal groups. In a GEMM, K also holds a slot of padding for each.
      const bool is_gemm = std::ranges::count(all_, "a", &OperandInfo::name) != 0;
      const int axis = std::ranges::count(all_, "q_t", &OperandInfo::name) != 0 ? -2 : -1;
      const i64 length = is_gemm ? shape("a").back() - kSlot * std::ssize(values) : shape("x").end()[axis];
      for (i64 group = 0; i64 & end : values) end = length * ++group / std::ssize(values);
    } else if (name_ == "positions") {
      std::ranges::generate(values, [&] { return random_() % std::max<i64>(shape("cos_sin")[0], 1); });
    } else if (name_ == "row_counts") {
      std::ranges::fill(values, group_rows_);
    } else if (name_ == "slots") {
      scatter(values, shape("k_cache")[0] * block_size());
    } else if (name_ == "block_table") {
      scatter(values, shape("k_cache")[0]);
    } else if (name_ == "seq_starts" || name_ == "q_starts") {
      for (size_t sequence = 0; sequence < values.size(); ++sequence) values[sequence] = start_of(sequence);
    } else if (name_ == "seq_lens" && all_.front().name == "q") {
      std::ranges::fill(values, shape("block_table")[1] * block_size());
    } else if (name_ == "seq_lens") {
      for (size_t sequence = 0; sequence < values.size(); ++sequence) {
        const i64 rows = shape("k").size() == 4 ? shape("k")[1] : start_of(sequence + 1) - start_of(sequence);
        values[sequence] = std::min(rows, shape("block_table")[1] * block_size());
      }
    } else if (name_ == "ids") {
      choose_experts(values);
    } else if (name_ == "expert_map") {
      for (i64 id = 0; id < std::ssize(values); ++id) values[id] = id < shape("w1")[0] ? id : -1;
    } else {
      throw std::logic_error("no rule draws the indices " + name_);
    }
  }

 private:
  const std::vector<i64>& shape(std::string_view name) const {
    return std::ranges::find(all_, name, &OperandInfo::name)->shape;
  }

  i64 block_size() const {
    const std::vector<i64>& cache = shape("k_cache");
    return cache.size() == 3 ? 1 : cache[cache.size() == 4 ? 1 : 3];
  }

  // Packed sequences share the rows evenly: those of the first operand, k or q.
  i64 start_of(size_t sequence) const {
    return all_.front().shape[0] * static_cast<i64>(sequence) / std::max<i64>(shape("block_table")[0], 1);
  }

  // Distinct for as long as there are enough below `limit`.
  void scatter(std::vector<i64>& values, i64 limit) {
    for (i64 next = 0; i64 & value : values) value = next++ % std::max<i64>(limit, 1);
    std::ranges::shuffle(values, random_);
  }

  // Set 0 starts with an expert that this rank holds, or its check might see only zeros.
  void choose_experts(std::vector<i64>& values) {
    std::vector<i64> experts(count_of_ids(all_));
    std::iota(experts.begin(), experts.end(), 0);
    const size_t top_k = shape("ids")[1];
    for (size_t choice = 0; choice < values.size(); ++choice) {
      const size_t j = choice % top_k % experts.size();
      if (choice != 0 || set_ != 0) std::swap(experts[j], experts[j + random_() % (experts.size() - j)]);
      values[choice] = experts[j];
    }
  }

  std::span<const OperandInfo> all_;
  std::string name_;
  size_t set_;
  std::mt19937_64 random_;
  i64 group_rows_ = std::numeric_limits<std::int32_t>::max();
};

}  // namespace

i64 count_of_ids(std::span<const OperandInfo> all) {
  auto table = std::ranges::find(all, "expert_map", &OperandInfo::name);
  if (table == all.end()) table = std::ranges::find(all, "w1", &OperandInfo::name);
  return std::max<i64>(table->shape[0], 1);
}

std::vector<i64> random_indices(const Spec& spec, const OperandInfo& operand,
                                std::span<const OperandInfo> all, size_t set) {
  if (operand.bytes == 0) return {};
  std::vector<i64> values(std::reduce(operand.shape.begin(), operand.shape.end(), i64{1}, std::multiplies()));
  Drawer(spec, operand, all, set).fill(values);

  std::vector<i64> memory(operand.bytes / size_of(operand.dtype));
  for (i64 next = 0; const i64 value : values) {
    i64 offset = 0;
    for (i64 axis = std::ssize(operand.shape), rest = next++; axis-- > 0; rest /= operand.shape[axis])
      offset += rest % operand.shape[axis] * operand.strides[axis];
    memory[offset] = value;
  }
  return memory;
}

}  // namespace jit::tools
