#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace jit {

using i64 = std::int64_t;

// No extent, stride or tensor may span more elements. Products saturate just above it.
inline constexpr i64 kMaxElements = i64{1} << 48;

constexpr i64 ceil_div(i64 value, i64 divisor) { return (value + divisor - 1) / divisor; }
constexpr i64 round_up(i64 value, i64 multiple) { return ceil_div(value, multiple) * multiple; }
i64 saturating_product(i64 a, i64 b);

// A named dimension or stride, bound at launch.
struct Dim {
  std::string name;
  i64 min = 0;
  i64 max = kMaxElements;
  i64 multiple_of = 1;
};

// A size known up to the named dimensions: a number times dimensions, rounded-up quotients and sums.
// The factors are kept sorted, so that equal products compare equal.
class Extent {
 public:
  Extent(i64 value = 1) : coefficient_(value) {}
  static Extent dim(int index);

  friend Extent operator*(Extent a, const Extent& b);
  friend Extent operator+(Extent value, i64 addend);
  friend Extent ceil_div(Extent value, i64 divisor);
  friend Extent round_up(const Extent& value, i64 multiple) { return ceil_div(value, multiple) * multiple; }
  bool operator==(const Extent& other) const { return code() == other.code(); }

  std::optional<i64> constant() const;
  // The index of the dimension, if this is nothing more than one.
  std::optional<int> as_dim() const;
  i64 evaluate(std::span<const i64> dims) const;
  // In another arithmetic, which has `number`, `times` and `ceil_div`, and numbers that add.
  template <class Arithmetic>
  auto evaluate_with(const auto& dims) const -> decltype(Arithmetic::number(0)) {
    auto value = Arithmetic::number(coefficient_);
    for (const Factor& f : factors_) {
      const auto inner =
          f.dividend.empty() ? dims[f.dim] : f.dividend[0].template evaluate_with<Arithmetic>(dims);
      value = Arithmetic::times(value, f.addend != 0    ? inner + Arithmetic::number(f.addend)
                                       : f.divisor != 1 ? Arithmetic::ceil_div(inner, f.divisor)
                                                        : inner);
    }
    return value;
  }
  // A number that divides every value this can take; 0 for the constant 0.
  i64 known_divisor(std::span<const Dim> dims) const;

  // With the dimensions' names, for people. Without them, as C++ over `dim[]`.
  std::string text(std::span<const Dim> dims) const;
  std::string code() const { return text({}); }

 private:
  struct Factor {
    int dim = 0;
    std::vector<Extent> dividend;  // One for a quotient or a sum, none for a dimension.
    i64 divisor = 1;
    i64 addend = 0;

    std::string text(std::span<const Dim> dims) const;
  };

  i64 coefficient_;
  std::vector<Factor> factors_;
};

using Shape = std::vector<Extent>;

Extent product(std::span<const Extent> extents);
Shape dense_strides(const Shape& shape);
std::vector<i64> evaluate(const Shape& shape, std::span<const i64> dims);
std::string text(const Shape& shape, std::span<const Dim> dims);

}  // namespace jit
