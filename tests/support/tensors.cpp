#include "tests/support/tensors.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

namespace jit::test {
namespace {

struct Format {
  int mantissa, bias;
  std::uint64_t largest;  // The code of the largest finite value.
};

Format format_of(DType dtype) {
  constexpr Format kFormats[] = {
      {23, 127, 0x7f7fffff}, {10, 15, 0x7bff}, {7, 127, 0x7f7f}, {3, 7, 0x7e}, {2, 15, 0x7b}};
  return kFormats[static_cast<int>(dtype)];
}

std::uint64_t sign_bit(DType dtype) { return std::uint64_t{1} << (8 * size_of(dtype) - 1); }

std::uint64_t encode(DType dtype, double value) {
  if (dtype >= DType::i32) return static_cast<std::int64_t>(value);
  if (std::isnan(value)) return sign_bit(dtype) - 1;
  const Format format = format_of(dtype);
  const double size = std::min(std::abs(value), 1e39);
  const int exponent = std::max(size == 0 ? -200 : std::ilogb(size), 1 - format.bias);
  const auto steps = static_cast<std::uint64_t>(std::nearbyint(std::ldexp(size, format.mantissa - exponent)));
  const std::uint64_t code =
      (static_cast<std::uint64_t>(exponent + format.bias - 1) << format.mantissa) + steps;
  return std::min(code, format.largest + (size_of(dtype) == 1 ? 0 : 1)) |
         (std::signbit(value) ? sign_bit(dtype) : 0);
}

double decode(DType dtype, std::uint64_t bits) {
  if (dtype == DType::i32) return static_cast<std::int32_t>(bits);
  if (dtype > DType::i32) return static_cast<double>(static_cast<std::int64_t>(bits));
  const Format format = format_of(dtype);
  const std::uint64_t code = bits & (sign_bit(dtype) - 1);
  const int exponent = std::max(static_cast<int>(code >> format.mantissa), 1);
  const std::uint64_t steps = code - (static_cast<std::uint64_t>(exponent - 1) << format.mantissa);
  double size = std::ldexp(static_cast<double>(steps), exponent - format.bias - format.mantissa);
  if (code > format.largest) size = code == format.largest + 1 && dtype != DType::e4m3 ? INFINITY : NAN;
  return (bits & sign_bit(dtype)) != 0 ? -size : size;
}

}  // namespace

std::int64_t count_of(const Extents& shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

double rounded_to(DType dtype, double value) { return decode(dtype, encode(dtype, value)); }

HostTensor tensor_of(DType dtype, Extents shape, const std::vector<double>& values) {
  HostTensor tensor{dtype, std::move(shape)};
  for (const double value : values) {
    const std::uint64_t bits = encode(dtype, value);
    tensor.bytes.append(reinterpret_cast<const char*>(&bits), size_of(dtype));
  }
  return tensor;
}

std::vector<double> values_of(const HostTensor& tensor) {
  std::vector<double> values;
  for (size_t at = 0; at < tensor.bytes.size(); at += size_of(tensor.dtype)) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &tensor.bytes[at], size_of(tensor.dtype));
    values.push_back(decode(tensor.dtype, bits));
  }
  return values;
}

HostTensor random_tensor(DType dtype, Extents shape, unsigned seed, double deviation) {
  std::mt19937 generator(seed);
  std::normal_distribution<double> normal(0, deviation);
  std::vector<double> values(count_of(shape));
  std::ranges::generate(values, [&] { return normal(generator); });
  return tensor_of(dtype, std::move(shape), values);
}

HostTensor poisoned(DType dtype, Extents shape) {
  std::string bytes(count_of(shape) * size_of(dtype), '\xff');
  return {dtype, std::move(shape), std::move(bytes)};
}

}  // namespace jit::test
