#include <jit/c_api.h>

#include <functional>
#include <thread>

#include "tests/support/errors.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/targets.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test {
namespace {

constexpr const char* kSpec =
    R"({"op": "quantize", "x": {"dtype": "f32", "shape": ["M", 4]}, "recipe": "te_current"})";
constexpr kernjit_dim kRows = {"M", 2};

testing::AssertionResult fails(kernjit_status status, std::string_view part,
                               kernjit_status expected = KERNJIT_INPUT_ERROR) {
  if (status == expected) return holds(kernjit_last_error(), part);
  return testing::AssertionFailure() << "the status is " << status << "; " << kernjit_last_error();
}

class CApi : public OnEachTarget {
 protected:
  void SetUp() override {
    OnEachTarget::SetUp();
    if (IsSkipped()) return;
    ASSERT_EQ(kernjit_runtime_create(&options, &handle), KERNJIT_OK) << kernjit_last_error();
    ASSERT_EQ(kernjit_spec_parse(kSpec, &spec), KERNJIT_OK);
    ASSERT_EQ(kernjit_get_kernel(handle, spec, &kernel), KERNJIT_OK) << kernjit_last_error();
    memory.emplace(2048, on_gpu());
    memory->fill(0x40);
    const DLDevice device = {on_gpu() ? kDLCUDA : kDLCPU, 0};
    x = {memory->data(), device, 2, {kDLFloat, 32, 1}, shape, nullptr, 0};
    q = {memory->data(), device, 2, {10, 8, 1}, shape, nullptr, 64};
    scale = {memory->data(), device, 1, {kDLFloat, 32, 1}, &one, nullptr, 128};
    workspace = {memory->data(), device, 1, {kDLUInt, 8, 1}, &bytes, nullptr, 1024};
  }
  void TearDown() override {
    kernjit_kernel_free(kernel);
    kernjit_spec_free(spec);
    kernjit_runtime_free(handle);
  }

  kernjit_status launch() { return kernjit_launch(kernel, arguments, 3, &how); }
  std::string codes() const { return memory->read(64, 8); }

  Scratch scratch;
  std::string folder = scratch / "cache";
  kernjit_options options = {.target = GetParam().c_str(), .cache_dir = folder.c_str()};
  kernjit_runtime* handle = nullptr;
  kernjit_spec* spec = nullptr;
  kernjit_kernel* kernel = nullptr;
  std::optional<tools::Buffer> memory;
  std::int64_t shape[2] = {2, 4}, one = 1, bytes = 1024;
  DLTensor x, q, scale, workspace;
  kernjit_argument arguments[3] = {{"x", &x}, {"q", &q}, {"scale", &scale}};
  kernjit_launch_options how = {.workspace = &workspace};
};

TEST_P(CApi, DescribesASpec) {
  const char* text = nullptr;
  ASSERT_EQ(kernjit_spec_canonical(spec, &text), KERNJIT_OK);
  EXPECT_EQ(text, Spec::parse(kSpec).canonical());
  ASSERT_EQ(kernjit_spec_hash(spec, &text), KERNJIT_OK);
  EXPECT_EQ(text, Spec::parse(kSpec).hash());

  std::string seen;
  const auto note = [](void* to, const kernjit_operand* operand) {
    *static_cast<std::string*>(to) +=
        (testing::Message() << operand->name << ' ' << +operand->dtype.code << ' ' << operand->shape[0] << ' '
                            << operand->bytes << (operand->access == KERNJIT_WRITE ? " written;" : ";"))
            .GetString();
  };
  ASSERT_EQ(kernjit_spec_operands(spec, &kRows, 1, note, &seen), KERNJIT_OK);
  EXPECT_EQ(seen, "x 2 2 32;q 10 2 8 written;scale 2 1 4 written;");
  size_t needed = 0;
  ASSERT_EQ(kernjit_workspace_bytes(kernel, &kRows, 1, &needed), KERNJIT_OK);
  EXPECT_EQ(needed, 1024U);
  EXPECT_TRUE(fails(kernjit_spec_operands(spec, nullptr, 0, note, &seen), "dimension M"));
}

TEST_P(CApi, LaunchesAfterTheOtherHandlesAreFreed) {
  kernjit_runtime_free(std::exchange(handle, nullptr));
  kernjit_spec_free(std::exchange(spec, nullptr));
  ASSERT_EQ(launch(), KERNJIT_OK) << kernjit_last_error();
  EXPECT_EQ(codes(), std::string(8, 0x7e));
}

TEST_P(CApi, CallsWithAnAllocator) {
  const auto place = [](void* base, const kernjit_operand* operand) -> void* {
    const std::string_view name = operand->name;
    return static_cast<char*>(base) + (name == "q" ? 64 : name == "scale" ? 128 : 1024);
  };
  ASSERT_EQ(kernjit_call(kernel, arguments, 1, place, memory->data(), nullptr), KERNJIT_OK);
  EXPECT_EQ(codes(), std::string(8, 0x7e));

  const auto call_with = [&](kernjit_allocator allocate) {
    return kernjit_call(kernel, arguments, 1, allocate, nullptr, nullptr);
  };
  EXPECT_TRUE(fails(call_with(nullptr), "allocate is a null pointer"));
  EXPECT_TRUE(fails(call_with([](auto, auto) -> void* { return nullptr; }), "no memory", KERNJIT_ERROR));
  EXPECT_TRUE(fails(call_with([](auto, auto) -> void* { throw 1; }), "a callback threw", KERNJIT_ERROR));
}

TEST_P(CApi, RefusesBadTensorsAndWritesNothing) {
  std::int64_t wide[] = {2, 5};
  std::int64_t negative[] = {-2, 4};
  std::int64_t turned[] = {1, 2};
  const std::pair<std::function<void()>, const char*> cases[] = {
      {[&] { x.dtype = {kDLFloat, 16, 1}; }, "x is f16: the spec says f32"},
      {[&] { x.dtype = {kDLFloat, 64, 1}; }, "x is of DLPack's type (code 2, bits 64, lanes 1)"},
      {[&] { x.dtype.lanes = 4; }, "lanes 4"},
      {[&] { x.device.device_type = kDLOpenCL; }, "x is neither on the cpu nor"},
      {[&] { x.device = {kDLCUDA, -1}; }, "x is neither on the cpu nor"},
      {[&] { x.device = {kDLCUDA, 1}; }, "and x is on cuda:1"},
      {[&] { x.shape = wide; }, "x has shape [2, 5]"},
      {[&] { x.shape = negative; }, "M is -2"},
      {[&] { x.shape = nullptr; }, "the shape of x is a null pointer"},
      {[&] { x.ndim = -1; }, "x has -1 dimensions"},
      {[&] { x.ndim = 1; }, "x has shape [2]"},
      {[&] { x.strides = turned; }, "x has strides [1, 2]"},
      {[&] { x.byte_offset = 4; }, "alignment"},
      {[&] { x.byte_offset = 64; }, "overlaps"},
      {[&] { x.data = nullptr, x.byte_offset = 16; }, "x is a null pointer"},
      {[&] { arguments[0].tensor = nullptr; }, "x is a null pointer"},
      {[&] { arguments[0].name = nullptr; }, "name is a null pointer"},
      {[&] { arguments[0].name = "y"; }, "no operand \"y\""},
      {[&] { how.workspace = nullptr; }, "needs 1024 bytes"},
      {[&] { how.workspace = &x; }, "rank 1"},
      {[&] { how.max_sms = -1; }, "max_sms is -1"}};
  const auto good = std::tuple(x, arguments[0], how);
  for (const auto& [spoil, message] : cases) {
    spoil();
    EXPECT_TRUE(fails(launch(), message));
    std::tie(x, arguments[0], how) = good;
  }
  for (DLTensor* tensor : {&x, &q, &scale, &workspace}) tensor->device = {on_gpu() ? kDLCPU : kDLCUDA, 0};
  EXPECT_TRUE(fails(launch(), "and this kernel is for the target"));
  EXPECT_TRUE(fails(kernjit_launch(kernel, nullptr, 0, nullptr), "no tensors"));
  EXPECT_TRUE(fails(kernjit_launch(kernel, arguments, 33, nullptr), "at most 32"));
  EXPECT_EQ(codes(), std::string(8, 0x40));
}

TEST_P(CApi, RefusesNullPointers) {
  const char* text = nullptr;
  size_t size = 0;
  const kernjit_dim unnamed = {nullptr, 1};
  const auto ignore = [](void*, const kernjit_operand*) {};
  const auto refused = [](kernjit_status status) { return fails(status, "is a null pointer"); };
  EXPECT_TRUE(refused(kernjit_spec_parse(nullptr, &spec)));
  EXPECT_TRUE(refused(kernjit_spec_parse(kSpec, nullptr)));
  EXPECT_TRUE(refused(kernjit_spec_canonical(nullptr, &text)));
  EXPECT_TRUE(refused(kernjit_spec_canonical(spec, nullptr)));
  EXPECT_TRUE(refused(kernjit_spec_hash(nullptr, &text)));
  EXPECT_TRUE(refused(kernjit_spec_hash(spec, nullptr)));
  EXPECT_TRUE(refused(kernjit_spec_operands(nullptr, &kRows, 1, ignore, nullptr)));
  EXPECT_TRUE(refused(kernjit_spec_operands(spec, nullptr, 1, ignore, nullptr)));
  EXPECT_TRUE(refused(kernjit_spec_operands(spec, &unnamed, 1, ignore, nullptr)));
  EXPECT_TRUE(refused(kernjit_spec_operands(spec, &kRows, 1, nullptr, nullptr)));
  EXPECT_TRUE(refused(kernjit_runtime_create(&options, nullptr)));
  EXPECT_TRUE(refused(kernjit_precompile(nullptr, kSpec, 0, nullptr)));
  EXPECT_TRUE(refused(kernjit_warmup(handle, nullptr, 0, nullptr)));
  EXPECT_TRUE(refused(kernjit_get_kernel(nullptr, spec, &kernel)));
  EXPECT_TRUE(refused(kernjit_get_kernel(handle, nullptr, &kernel)));
  EXPECT_TRUE(refused(kernjit_get_kernel(handle, spec, nullptr)));
  EXPECT_TRUE(refused(kernjit_workspace_bytes(nullptr, &kRows, 1, &size)));
  EXPECT_TRUE(refused(kernjit_workspace_bytes(kernel, &kRows, 1, nullptr)));
  EXPECT_TRUE(refused(kernjit_launch(nullptr, arguments, 3, &how)));
  EXPECT_TRUE(refused(kernjit_launch(kernel, nullptr, 3, &how)));
  EXPECT_EQ(launch(), KERNJIT_OK);  // No handle was overwritten.
}

TEST_P(CApi, RefusesBadTextWithAMessageForEachThread) {
  EXPECT_TRUE(fails(kernjit_spec_parse(R"({"op": "quantise"})", &spec), "quantize"));
  EXPECT_TRUE(fails(kernjit_precompile(handle, "[", 0, nullptr), "not valid JSON"));
  EXPECT_TRUE(fails(kernjit_precompile(handle, kSpec, -1, nullptr), "jobs is -1"));
  EXPECT_TRUE(fails(kernjit_spec_parse("{", &spec), "not valid JSON"));
  std::thread([&] {
    EXPECT_STREQ(kernjit_last_error(), "");
    options.target = "sm_12";
    EXPECT_TRUE(fails(kernjit_runtime_create(&options, &handle), "sm_12"));
  }).join();
  EXPECT_TRUE(holds(kernjit_last_error(), "not valid JSON"));
}

TEST_P(CApi, PrecompilesAndWarmsUpWithNoCompiler) {
  const std::string amax = R"({"op": "amax", "x": {"dtype": "f32", "shape": [8]}})";
  const std::string manifest = R"({"kernels": [{"op": "amax"}, )" + amax + "]}";
  kernjit_runtime* serving = nullptr;
  kernjit_report report{};
  options.no_compile = 1;
  ASSERT_EQ(kernjit_runtime_create(&options, &serving), KERNJIT_OK);
  EXPECT_TRUE(fails(kernjit_warmup(serving, amax.c_str(), 0, &report), "amax", KERNJIT_ERROR));
  EXPECT_EQ(report.failed, 1U);
  EXPECT_TRUE(fails(kernjit_precompile(handle, manifest.c_str(), 1, &report), "$.kernels[0].x"));
  EXPECT_EQ(std::pair(report.compiled, report.failed), std::pair(1UL, 1UL));
  EXPECT_EQ(kernjit_warmup(serving, amax.c_str(), 0, &report), KERNJIT_OK) << kernjit_last_error();
  EXPECT_EQ(std::pair(report.cached, report.failed), std::pair(1UL, 0UL));
  kernjit_runtime_free(serving);
}

KJ_TEST_ON_EACH_TARGET(CApi);

}  // namespace
}  // namespace jit::test
