#include "tests/kernels/gemm/fixture.hpp"

#include <cmath>
#include <random>

#include "runtime/launch/binding.hpp"
#include "tools/kernjit/run/placed.hpp"

namespace jit::test {
namespace {

double draw(const std::string& operand, Data data, std::mt19937& generator) {
  const auto integer = [&](int low, int high) { return std::uniform_int_distribution(low, high)(generator); };
  if (operand.ends_with("scale"))
    return data == Data::exact ? integer(1, 15) / 8.0 : integer(500, 1500) / 1e3;
  if (operand == "bias" || operand == "out") return integer(-100, 100);
  if (data == Data::exact) return integer(-3, 3);
  const double value = std::normal_distribution<double>(0, 8)(generator);
  return data == Data::positive ? std::abs(value) : value;
}

HostTensor random_operand(const OperandInfo& operand, Data data, std::mt19937& generator) {
  std::vector<double> values(count_of(operand.shape));
  for (double& value : values) {
    value = operand.dtype == DType::u8 ? std::uniform_int_distribution(124, 128)(generator)  // e8m0.
                                       : draw(operand.name, data, generator);
  }

  // Along a stride of 0 the elements are one and the same.
  std::int64_t inner = 1;
  for (size_t axis = operand.shape.size(); axis-- > 0; inner *= operand.shape[axis]) {
    if (operand.strides[axis] != 0) continue;
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = values[i - i / inner % operand.shape[axis] * inner];
  }
  return tensor_of(operand.dtype, operand.shape, values);
}

DimValues dims_of(const GemmSpec& spec, const HostTensors& inputs) {
  DimValues dims;
  for (const auto& [name, shape] : {std::pair{"a", spec.a.shape}, {"b", spec.b.shape}}) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const auto* dim = std::get_if<std::string>(&shape[axis])) dims[*dim] = inputs.at(name).shape[axis];
    }
  }
  return with_named_strides(spec, dims);
}

}  // namespace

GemmSpec gemm_of(std::vector<Size> a, std::vector<Size> b, ScaleSpec a_scale, ScaleSpec b_scale, DType out) {
  GemmSpec spec{{DType::e4m3, std::move(a)},
                {DType::e4m3, std::move(b)},
                std::move(a_scale),
                std::move(b_scale),
                {out}};
  if (spec.a.shape.size() < spec.b.shape.size()) spec.group_sizes = {DType::i32};
  return spec;
}

HostTensors make_inputs(const GemmSpec& spec, const GemmInputs& wanted) {
  const Spec parsed = spec;
  std::mt19937 generator(1);
  HostTensors inputs;
  for (const OperandInfo& operand : parsed.operands(with_named_strides(parsed, wanted.dims))) {
    if (operand.access == Access::write) {
      inputs[operand.name] = poisoned(operand.dtype, operand.shape);
    } else if (operand.name == "group_sizes" || operand.name == "row_counts" || operand.name == "k_ends") {
      EXPECT_EQ(std::ssize(wanted.counts), operand.shape[0]);
      inputs[operand.name] = tensor_of(operand.dtype, operand.shape, wanted.counts);
    } else {
      inputs[operand.name] = random_operand(operand, wanted.data, generator);
    }
  }
  return inputs;
}

void expect_exact(const GemmSpec& spec, const HostTensors& inputs, const HostTensor& out) {
  const auto wanted = reference::gemm(spec, inputs);
  const std::vector<double> got = values_of(out);
  ASSERT_EQ(got.size(), wanted.size());
  const std::string& before = inputs.at("out").bytes;
  const size_t size = size_of(out.dtype);
  const size_t n = out.shape.back();
  for (size_t i = 0; i < got.size(); ++i) {
    if (const std::optional<double> sum = wanted[i]; sum && spec.activation == "swiglu") {
      // The exponential is not exact: its argument, up to 90, has 24 bits.
      const double slack = 1e-5 * (std::abs(*sum) + (spec.accumulate ? 100 : 0)) + 1e-25;
      ASSERT_TRUE(got[i] >= rounded_to(out.dtype, *sum - slack) &&
                  got[i] <= rounded_to(out.dtype, *sum + slack))
          << got[i] << " for " << *sum << " at row " << i / n << ", column " << i % n;
    } else if (sum) {
      ASSERT_EQ(got[i], rounded_to(out.dtype, *sum)) << "row " << i / n << ", column " << i % n;
    } else {
      ASSERT_EQ(out.bytes.compare(i * size, size, before, i * size, size), 0)
          << "row " << i / n << " was written";
    }
  }
}

void expect_close(const GemmSpec& spec, const HostTensors& inputs, const HostTensor& out, double tolerance) {
  const auto wanted = reference::gemm(spec, inputs);
  const std::vector<double> got = values_of(out);
  ASSERT_EQ(got.size(), wanted.size());
  double norm = 0;
  double error = 0;
  double worst = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double sum = wanted[i].value_or(NAN);
    norm = std::hypot(norm, sum);
    error = std::hypot(error, got[i] - sum);
    worst = std::max(worst, std::abs(got[i] - sum));
  }
  EXPECT_LE(error / norm, tolerance) << Spec(spec).canonical();
  EXPECT_LE(worst, 10 * tolerance * norm / std::sqrt(got.size())) << Spec(spec).canonical();
}

HostTensor GemmFixture::multiply(const GemmSpec& spec, const HostTensors& inputs, Runtime& from) {
  const Kernel kernel = from.get_kernel(spec);
  const auto launch = [&](int max_sms, int scale_align) {
    std::map<std::string, tools::PlacedTensor> placed;
    std::vector<Argument> arguments;
    for (OperandInfo info : kernel.operands(dims_of(spec, inputs))) {
      if (info.name.ends_with("scale")) info.align = std::max(info.align, scale_align);
      arguments.push_back(
          placed.try_emplace(info.name, info, inputs.at(info.name).bytes, on_gpu()).first->second.argument());
    }
    kernel.launch(arguments, nullptr, {.max_sms = max_sms});
    return placed.at("out").collect();
  };
  HostTensor out = launch(0, 16);
  for (const auto& [max_sms, scale_align] : {std::pair{1, 4}, {0, 4}, {1, 16}, {3, 16}, {7, 4}}) {
    EXPECT_TRUE(launch(max_sms, scale_align) == out)
        << "the bits differ with max_sms = " << max_sms << " and scales aligned to " << scale_align;
    if (!on_gpu()) break;  // It has one path for all of these.
  }
  return out;
}

void GemmFixture::check(const GemmSpec& spec, const GemmInputs& wanted, Runtime& from) {
  SCOPED_TRACE(Spec(spec).canonical() + testing::PrintToString(wanted.dims) +
               testing::PrintToString(wanted.counts));
  const HostTensors inputs = make_inputs(spec, wanted);
  expect_exact(spec, inputs, multiply(spec, inputs, from));
}

}  // namespace jit::test
