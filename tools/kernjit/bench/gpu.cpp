#include "tools/kernjit/bench/gpu.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include <fmt/format.h>

#include "compiler/backend/backends.hpp"
#include "runtime/launch/driver.hpp"

namespace jit::tools {
namespace {

constexpr int kThreads = 256;
constexpr int kStridingBlocks = 1024;

}  // namespace

Source helper_source(Target target) {
  return {.target = target,
          .text = "#include \"bench/helpers.cuh\"\n",
          .headers = {template_files().begin(), template_files().end()},
          .flags = flags_for(target)};
}

Gpu::Gpu() : sums_(sizeof(bench::Sums), true) {
  const Source source = helper_source(cuda::target_of(cuda::current_device()));
  const Nvrtc& nvrtc = Nvrtc::get(std::min(cuda::driver_version() / 1000, kNewestCuda));
  KJ_CUDA(cuModuleLoadData, &module_, nvrtc.compile(source).code.data());
  KJ_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
}

void Gpu::synchronize() const { KJ_CUDA(cuStreamSynchronize, stream_); }

CUfunction Gpu::function(const std::string& name) {
  CUfunction function = nullptr;
  KJ_CUDA(cuModuleGetFunction, &function, module_, name.c_str());
  return function;
}

template <class... Arguments>
void Gpu::launch(const std::string& name, i64 blocks, bool overlap, Arguments... arguments) {
  if (blocks == 0) return;
  CUlaunchAttribute attribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  attribute.value.programmaticStreamSerializationAllowed = 1;
  overlap = overlap && has_dependent_launch(cuda::target_of(cuda::current_device()));
  const CUlaunchConfig config{
      static_cast<unsigned>(blocks), 1, 1, kThreads, 1, 1, 0, stream_, &attribute, overlap ? 1U : 0U};
  void* parameters[] = {static_cast<void*>(&arguments)...};
  KJ_CUDA(cuLaunchKernelEx, &config, function(name), parameters, nullptr);
}

void Gpu::fill(const Buffer& buffer, DType dtype, float mean, float deviation) {
  launch("fill", kStridingBlocks, false, numbers_of({buffer.data(), dtype}),
         static_cast<i64>(buffer.size() / size_of(dtype)), ++seed_, mean, deviation);
}

void Gpu::copy(void* to, const void* from, i64 bytes, bool overlap) {
  launch("copy", ceil_div(bytes / 16, kThreads), overlap, to, from, bytes / 16);
}

void Gpu::rms_norm(const Tensor& x, const Tensor& weight, const Tensor& out) {
  if (x.shape[1] != bench::kNormColumns) throw std::logic_error("rms_norm is built for one length of row");
  launch("rms_norm", x.shape[0], true, x.data, weight.data, out.data);
}

void Gpu::swiglu(const Tensor& gate_and_up, const Tensor& out) {
  const auto packs = static_cast<unsigned>(out.shape[0] * out.shape[1] / 8);
  launch("swiglu_rows", ceil_div(packs, kThreads), true, gate_and_up.data, out.data, packs,
         static_cast<unsigned>(out.shape[1] / 8));
}

void Gpu::add(const Tensor& x, const Tensor& y, const Tensor& out) {
  const i64 count = out.shape[0] * out.shape[1];
  launch("reference_add", ceil_div(count, kThreads), false, x.data, y.data, out.data, count);
}

void Gpu::gelu_tanh(const Tensor& x, const Tensor& out) {
  const i64 count = out.shape[0] * out.shape[1];
  launch("reference_gelu_tanh", ceil_div(count, kThreads), false, x.data, out.data, count);
}

void Gpu::reference_gemm(const bench::Factor& a, const bench::Factor& b, i64 batches, i64 depth,
                         const void* out) {
  launch("reference_gemm", batches * ceil_div(a.rows, 64) * ceil_div(b.rows, 64), false, a, b, depth, out);
}

double Gpu::compare(const Tensor& got, const Tensor& want, i64 count, const Tolerance& tolerance) {
  sums_.fill(0);
  launch("compare", kStridingBlocks / 4, false, numbers_of(got), numbers_of(want), count,
         static_cast<float>(tolerance.rtol), sums_.data());
  bench::Sums sums{};
  std::memcpy(&sums, sums_.read(0, sizeof sums).data(), sizeof sums);
  if (sums.error_squared == 0) return 0;

  const double error = std::sqrt(sums.error_squared / sums.want_squared);
  const double excess =
      std::bit_cast<float>(sums.worst_excess) / std::sqrt(sums.want_squared / static_cast<double>(count));
  if (excess <= tolerance.atol && error <= tolerance.norm) return error;
  throw Error(fmt::format(
      "wrong output: the error is {:.2e} in norm (limit {:.2e}), and {:.2e} of the rms in one element "
      "(limit {:.2e})",
      error, tolerance.norm, excess, tolerance.atol));
}

}  // namespace jit::tools
