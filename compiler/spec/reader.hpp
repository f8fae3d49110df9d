#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compiler/spec/node.hpp"
#include "compiler/spec/operand.hpp"
#include "compiler/spec/parsed.hpp"

namespace jit {

using DTypes = std::vector<DType>;

inline const DTypes kFloatTypes = {DType::bf16, DType::f16, DType::f32};
inline const DTypes kFp8Types = {DType::e4m3, DType::e5m2};
inline const DTypes kIndexTypes = {DType::i32, DType::i64};

// What an op accepts for one operand.
struct OperandRule {
  DTypes dtypes;
  std::optional<DType> default_dtype;  // Implied where `dtypes` has one entry.
  std::optional<Shape> shape;          // If it follows from the rest. Otherwise the spec must give it,
  int min_rank = 0;                    // with a rank in this range.
  int max_rank = 0;
  Access access = Access::read;
  bool element_aligned = false;  // Scales, weights, bias and indices; the rest default to 16 bytes.
  Words other_keys;              // That the op reads from the operand's object itself.
  // The strides that another key implies, given dtype and shape. Strides in the spec must then agree.
  std::function<Shape(const Operand&)> implied_strides;
  std::string within;  // The object that holds the operand, if that is not the spec itself.
};

// Refuses a name of the user's that is not a short identifier.
void check_name(const Node& place, const std::string& name);

// An extent that kernels are specialized for, so that it cannot be a name.
int fixed_extent(const Node& operand, const Extent& extent, std::string_view what, int max);

DType read_dtype(const Node& node, const DTypes& allowed);

// Reads one spec for its op, and builds the canonical form on the way.
class SpecReader {
 public:
  using Value = std::variant<bool, i64, float, std::string, std::vector<i64>>;

  // Refuses any key but "op" and `keys`.
  SpecReader(Node root, Words keys);

  const Node& root() const { return root_; }
  Node operator[](std::string_view key) const;
  bool is_key(std::string_view name) const;
  // Lets a nested place, at a path like "b/0/scale", be read as if it were the spec's own key `name`.
  void alias(const std::string& name, const Node& node, const std::string& path);

  // The canonical form gets these by itself, less whatever has its default value.
  Operand operand(const std::string& name, const OperandRule& rule);
  std::optional<Operand> optional_operand(const std::string& name, const OperandRule& rule);
  bool flag(const std::string& key);

  // A dense tensor that only the op's own launches see. All operands must have been read.
  Operand temporary(std::string name, DType dtype, const Shape& shape);

  // Puts anything else that bears on the result into the canonical form, at a path like "recipe/rule".
  void record(const std::string& path, Value value) { values_[path] = std::move(value); }

  // Lowers the largest value that a launch accepts for `extent`; refuses a constant above it.
  void limit(const Node& place, const Extent& extent, i64 max);

  const std::vector<Dim>& dims() const { return dims_; }

  Spec finish(std::string op_name, std::shared_ptr<const Op> op) &&;

 private:
  struct Alias {
    Node node;
    std::string path;
  };

  Shape read_extents(const Node& list, size_t min_count, size_t max_count);
  Extent read_name(const Node& entry);
  void check_layout(const Node& node, const Operand& operand) const;
  std::string canonical(bool anonymous) const;

  Node root_;
  Words keys_;
  std::map<std::string, Alias, std::less<>> aliases_;
  size_t temporaries_ = 0;
  std::vector<Operand> operands_;
  std::vector<Dim> dims_;
  std::map<int, i64> limits_;
  std::map<std::string, Value> values_;
  std::map<std::string, Shape> shapes_;
  std::vector<std::string> named_operands_;
};

}  // namespace jit
