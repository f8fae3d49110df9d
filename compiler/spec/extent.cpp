#include "compiler/spec/extent.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit {

i64 saturating_product(i64 a, i64 b) {
  i64 result = 0;
  return __builtin_mul_overflow(a, b, &result) || result > kMaxElements ? kMaxElements + 1 : result;
}

Extent Extent::dim(int index) {
  Extent result;
  result.factors_.push_back({.dim = index});
  return result;
}

Extent operator*(Extent a, const Extent& b) {
  a.coefficient_ = saturating_product(a.coefficient_, b.coefficient_);
  if (a.coefficient_ == 0) return 0;
  a.factors_.insert(a.factors_.end(), b.factors_.begin(), b.factors_.end());
  std::ranges::sort(a.factors_, {}, [](const Extent::Factor& factor) { return factor.text({}); });
  return a;
}

Extent operator+(Extent value, i64 addend) {
  if (value.factors_.empty()) return value.coefficient_ + addend;
  if (addend == 0) return value;
  Extent sum;
  sum.factors_.push_back({.dividend = {std::move(value)}, .addend = addend});
  return sum;
}

Extent ceil_div(Extent value, i64 divisor) {
  if (value.factors_.empty()) return ceil_div(value.coefficient_, divisor);
  const i64 common = std::gcd(value.coefficient_, divisor);
  value.coefficient_ /= common;
  if (common == divisor) return value;
  Extent quotient;
  quotient.factors_.push_back({.dividend = {std::move(value)}, .divisor = divisor / common});
  return quotient;
}

std::optional<i64> Extent::constant() const {
  return factors_.empty() ? std::optional(coefficient_) : std::nullopt;
}

std::optional<int> Extent::as_dim() const {
  const bool bare = coefficient_ == 1 && factors_.size() == 1 && factors_[0].dividend.empty();
  return bare ? std::optional(factors_[0].dim) : std::nullopt;
}

i64 Extent::evaluate(std::span<const i64> dims) const {
  struct Saturating {
    static i64 number(i64 value) { return value; }
    static i64 times(i64 a, i64 b) { return saturating_product(a, b); }
    static i64 ceil_div(i64 value, i64 divisor) { return jit::ceil_div(value, divisor); }
  };
  return evaluate_with<Saturating>(dims);
}

i64 Extent::known_divisor(std::span<const Dim> dims) const {
  i64 value = coefficient_;
  for (const Factor& f : factors_) {
    const i64 inner = f.dividend.empty() ? dims[f.dim].multiple_of : f.dividend[0].known_divisor(dims);
    if (f.addend == 0 && inner % f.divisor == 0) value = saturating_product(value, inner / f.divisor);
  }
  return value;
}

std::string Extent::Factor::text(std::span<const Dim> dims) const {
  if (addend != 0) return fmt::format("({} + {})", dividend[0].text(dims), addend);
  if (!dividend.empty()) return fmt::format("ceil_div({}, {})", dividend[0].text(dims), divisor);
  return dims.empty() ? fmt::format("dim[{}]", dim) : dims[dim].name;
}

std::string Extent::text(std::span<const Dim> dims) const {
  std::vector<std::string> terms;
  for (const Factor& factor : factors_) terms.push_back(factor.text(dims));
  if (coefficient_ != 1 || terms.empty()) terms.push_back(std::to_string(coefficient_));
  return fmt::format("{}", fmt::join(terms, " * "));
}

Extent product(std::span<const Extent> extents) {
  return std::accumulate(extents.begin(), extents.end(), Extent(1), std::multiplies());
}

Shape dense_strides(const Shape& shape) {
  Shape strides;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    strides.push_back(product(std::span(shape).subspan(axis + 1)));
  }
  return strides;
}

std::vector<i64> evaluate(const Shape& shape, std::span<const i64> dims) {
  std::vector<i64> values;
  for (const Extent& extent : shape) values.push_back(extent.evaluate(dims));
  return values;
}

std::string text(const Shape& shape, std::span<const Dim> dims) {
  std::vector<std::string> entries;
  for (const Extent& extent : shape) entries.push_back(extent.text(dims));
  return fmt::format("{}", fmt::join(entries, ", "));
}

}  // namespace jit
