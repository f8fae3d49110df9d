// Quantizes two rows on the cpu target, so that it runs anywhere. On a GPU, call jit::get_kernel(spec),
// use device memory, and give the launch a stream.
#include <cstdint>
#include <cstdio>
#include <exception>
#include <memory_resource>

#include <jit/jit.hpp>

int main() try {
  jit::Options options = jit::Options::from_environment();
  options.target = "cpu";
  jit::Runtime runtime(options);

  const jit::Spec spec = jit::QuantizeSpec{.x = {.dtype = jit::DType::f32, .shape = {"M", 3}},
                                           .recipe = {.preset = "fbgemm_row"},
                                           .pad_to = 4,
                                           .dims = {{"M", {.min = 1, .max = 16384}}}};
  alignas(16) const float x[2][3] = {{1, -2, 4}, {0.5, 0.25, 0}};

  std::pmr::monotonic_buffer_resource pool;
  const auto allocate = [&](const jit::OperandInfo& operand) {
    return pool.allocate(operand.bytes, operand.align);
  };
  const jit::Outputs outputs =
      jit::call(runtime.get_kernel(spec), {{"x", {x, jit::DType::f32, {2, 3}}}}, allocate);
  const auto* q = static_cast<const std::uint8_t*>(outputs.at("q").data);
  const auto* scale = static_cast<const float*>(outputs.at("scale").data);

  for (int row = 0; row < 2; ++row, q += 4)
    std::printf("scale %.6f, codes %02x %02x %02x %02x\n", scale[row], q[0], q[1], q[2], q[3]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
