// Quantizes two rows on the cpu target, so that it runs anywhere. On a GPU, call jit::get_kernel(spec),
// pass device pointers, and give the launch a stream.
#include <cstdint>
#include <cstdio>
#include <exception>

#include <jit/jit.hpp>

int main() try {
  jit::Options options = jit::Options::from_environment();
  options.target = "cpu";
  jit::Runtime runtime(options);

  const jit::Spec spec = jit::QuantizeSpec{.x = {.dtype = jit::DType::f32, .shape = {"M", 3}},
                                           .recipe = {.preset = "fbgemm_row"},
                                           .pad_to = 4,
                                           .dims = {{"M", {.min = 1, .max = 16384}}}};
  const jit::Kernel quantize = runtime.get_kernel(spec);

  alignas(16) const float x[2][3] = {{1, -2, 4}, {0.5, 0.25, 0}};
  alignas(16) std::uint8_t q[2][4];
  float scale[2];
  quantize({{"x", {x, jit::DType::f32, {2, 3}}},
            {"q", {q, jit::DType::e4m3, {2, 4}}},
            {"scale", {scale, jit::DType::f32, {2}}}});

  for (int row = 0; row < 2; ++row) {
    std::printf("scale %.6f, codes %02x %02x %02x %02x\n", scale[row], q[row][0], q[row][1], q[row][2],
                q[row][3]);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
