#pragma once

#include <cstdint>
#include <vector>

#include "tools/kernjit/io/safetensors.hpp"

// Tensors for references. The conversions share no code with templates/.
namespace jit::test {

using tools::HostTensor;
using Extents = std::vector<std::int64_t>;

std::int64_t count_of(const Extents& shape);

// Rounds to nearest even; FP8 saturates.
HostTensor tensor_of(DType dtype, Extents shape, const std::vector<double>& values);
std::vector<double> values_of(const HostTensor& tensor);
double rounded_to(DType dtype, double value);

// Normally distributed, and the same for the same seed.
HostTensor random_tensor(DType dtype, Extents shape, unsigned seed, double deviation = 1);
// Every bit set: NaN in each float format. As an output's initial value, it shows what was not written.
HostTensor poisoned(DType dtype, Extents shape);

}  // namespace jit::test
