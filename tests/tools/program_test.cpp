#include "tests/support/program.hpp"

#include <nlohmann/json.hpp>

#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/errors.hpp"

namespace jit::test {
namespace {

using enum DType;
using nlohmann::json;
namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr std::string_view kSpec = R"({"op": "quantize", "recipe": "fbgemm_row", "pad_to": 128,
  "x": {"dtype": "bf16", "shape": ["M", 4000], "strides": ["S", 1]}, "dims": {"S": {"multiple_of": 8}}})";

HostTensors read_tensors(const fs::path& path) {
  const tools::SafetensorsFile file(path);
  HostTensors tensors;
  for (const std::string& name : file.names()) tensors[name] = file.read(name);
  return tensors;
}

// The program, in a folder with spec.json and in.safetensors.
struct Workplace {
  Program kernjit;
  HostTensor x = varied(bf16, {3, 4000});

  Workplace() {
    write_file(kernjit / "spec.json", kSpec);
    tools::write_safetensors(kernjit / "in.safetensors", {{"x", x}});
  }

  static Words run(const Words& further) {
    Words words = {"run", "spec.json", "--in", "in.safetensors", "--out", "out.safetensors"};
    words.insert(words.end(), further.begin(), further.end());
    return words;
  }

  Outcome succeed(const Words& arguments) const {
    const Outcome outcome = kernjit(arguments);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome;
  }

  void expect_output() const {
    expect_same_bits(read_tensors(kernjit / "out.safetensors"),
                     reference::quantize({preset("fbgemm_row"), false, 128}, {{"x", x}}));
    fs::remove(kernjit / "out.safetensors");
  }

  std::map<fs::path, std::string> files() const {
    std::map<fs::path, std::string> all;
    for (const auto& entry : fs::recursive_directory_iterator(kernjit / "")) {
      all[entry] = entry.is_regular_file() ? read_file(entry) : "";
    }
    return all;
  }

  // And nothing is written, not even to the cache.
  void expect_bad_input(const Words& arguments, std::string_view message) const {
    const auto before = files();
    const Outcome outcome = kernjit(arguments);
    EXPECT_EQ(outcome.status, 2) << message;
    EXPECT_TRUE(holds(outcome.err, message));
    EXPECT_EQ(outcome.out, "");
    EXPECT_TRUE(files() == before) << "something was written: " << message;
  }
};

class RunCommand : public OnEachTarget, public Workplace {
 protected:
  static Words run(Words further = {}) {
    further.insert(further.end(), {"--target", GetParam()});
    return Workplace::run(further);
  }
};

TEST_P(RunCommand, CompilesOnceAndWritesEachOutput) {
  kernjit.environment["KERNJIT_LOG"] = "1";
  EXPECT_TRUE(holds(succeed(run()).err, "compiled in"));
  expect_output();
  kernjit.environment = {{"KERNJIT_CACHE_DIR", "cache"}, {"KERNJIT_NO_COMPILE", "yes"}};
  const Outcome quiet = succeed(run());
  EXPECT_EQ(quiet.out + quiet.err, "");
  expect_output();
}

TEST_P(RunCommand, TakesAByteOrderMarkCrlfAndComments) {
  write_file(kernjit / "spec.json",
             "\xef\xbb\xbf// Saved on Windows\r\n" + std::string(kSpec) + " /* end */\r\n");
  succeed(run());
  expect_output();
}

TEST_P(RunCommand, BindsATensorOfACheckpoint) {
  tools::write_safetensors(kernjit / "in.safetensors", {{"h.0.weight", x}, {"x", scalar(1)}});
  succeed(run({"--bind", "x=h.0.weight"}));
  expect_output();
}

TEST_P(RunCommand, K3TakesNoRows) {
  x = varied(bf16, {0, 4000});
  tools::write_safetensors(kernjit / "in.safetensors", {{"x", x}});
  succeed(run());
  expect_output();
}

TEST_P(RunCommand, BadInputIsStatus2AndWritesNothing) {
  write_file(kernjit / "out.safetensors", "an earlier result");
  expect_bad_input(run({"--bind", "x"}), "expected OPERAND=TENSOR");
  expect_bad_input(run({"--bind", "xx=x"}), "the spec has no such operand");
  expect_bad_input(run({"--bind", "x=x", "--bind", "x=y"}), "x is bound twice");
  expect_bad_input(run({"--bind", "x=absent"}), "absent");
  expect_bad_input({"run", "spec.json", "--in", "in.safetensors", "--out", "./in.safetensors"},
                   "would replace");
  expect_bad_input(Workplace::run({"--target", "gpu"}), R"(the target is "gpu")");

  for (const auto& [tensor, message] :
       {std::pair(varied(f32, {3, 4000}), "x is f32 [3, 4000]: the spec says bf16"),
        {varied(bf16, {3, 8}), "the spec says bf16 [3, 4000]"},
        {varied(bf16, {8}), "x has shape [8]: the spec says [M, 4000]"}}) {
    tools::write_safetensors(kernjit / "in.safetensors", {{"x", tensor}});
    expect_bad_input(run(), message);
  }
  write_file(kernjit / "in.safetensors", "not safetensors");
  expect_bad_input(run(), "in.safetensors");
  write_file(kernjit / "spec.json", R"({"op": "quantise"})");
  expect_bad_input(run(), "kernjit: spec.json: $.op is \"quantise\": did you mean \"quantize\"?");
}

TEST_P(RunCommand, BroadcastElementsMustAgree) {
  write_file(kernjit / "spec.json", R"({"op": "quantize", "recipe": "fbgemm_row",
      "x": {"dtype": "bf16", "shape": [3, 4000], "strides": [0, 1]}})");
  expect_bad_input(run(), "elements share memory, but their values differ");
}

TEST_P(RunCommand, AMissUnderNoCompileIsStatus1) {
  kernjit.environment["KERNJIT_NO_COMPILE"] = "1";
  const Outcome outcome = kernjit(run());
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(holds(outcome.err, "KERNJIT_NO_COMPILE"));
  EXPECT_FALSE(fs::exists(kernjit / "out.safetensors"));
}

KJ_TEST_ON_EACH_TARGET(RunCommand);

class Commands : public testing::Test, public Workplace {
 protected:
  Commands() { kernjit.environment["CUDA_VISIBLE_DEVICES"] = "-1"; }  // None of these may need a GPU.

  json report(Words arguments) const {
    arguments.emplace_back("--json");
    return json::parse(succeed(arguments).out);
  }
};

TEST_F(Commands, BadFlagsAndSettingsAreStatus2) {
  expect_bad_input({}, "A command is required");
  expect_bad_input({"explian"}, "explian");
  expect_bad_input({"run", "spec.json"}, "--in is required");
  expect_bad_input({"explain", "absent.json"}, "absent.json: No such file");
  expect_bad_input({"explain", "spec.json", "--tuning", "spec.json"}, "$.format is missing");
  expect_bad_input({"precompile", "spec.json", "-j", "0"}, "--jobs");
  expect_bad_input({"precompile", "spec.json", "--target", "sm_90a,sm_90"}, R"(did you mean "sm_90a"?)");
  EXPECT_TRUE(holds(succeed({"--help"}).out, "precompile"));
  kernjit.environment["KERNJIT_NO_COMPILE"] = "maybe";
  expect_bad_input({"explain", "spec.json"}, R"(KERNJIT_NO_COMPILE is "maybe")");
}

TEST_F(Commands, RunFallsBackToTheCpuOnlyWhenNoTargetIsAskedFor) {
  for (const char* target : {"cuda", "sm_90a"}) EXPECT_EQ(kernjit(run({"--target", target})).status, 1);
  if (const std::string reason = why_unavailable("cpu"); !reason.empty()) GTEST_SKIP() << reason;
  EXPECT_TRUE(holds(succeed(run({})).err, "using the target cpu"));
  expect_output();
}

TEST_F(Commands, ExplainReportsTheSpecOperandsAndVariants) {
  const Spec spec = Spec::parse(kSpec);
  const json explained = report({"explain", "spec.json"});
  EXPECT_EQ(explained.at("hash"), spec.hash());
  EXPECT_EQ(explained.at("spec"), json::parse(spec.canonical()));
  EXPECT_EQ(explained.at("target"), "sm_90a");
  EXPECT_EQ(explained.at("operands").at(1).at("shape"), json::parse(R"(["M", 4096])"));
  EXPECT_TRUE(explained.at("variants").back().at("last_row").is_null());
  EXPECT_GT(explained.at("variants").at(0).at("launches").at(0).at("registers"), 0);

  const std::string text = succeed({"explain", "spec.json", "--target", "sm_89"}).out;
  for (const std::string& part : Words{spec.hash(), "sm_89", "[M, 4096]", "registers"})
    EXPECT_TRUE(holds(text, part));
  EXPECT_TRUE(holds(succeed({"explain", "spec.json", "--source"}).out, "__global__"));
  EXPECT_FALSE(fs::exists(kernjit / "cache"));
}

TEST_F(Commands, ExplainFollowsATuningFileAndNeedsNoCompiler) {
  kernjit.environment["KERNJIT_NVRTC"] = "absent.so";
  const json explained = report({"explain", "spec.json"});
  EXPECT_TRUE(holds(explained.at("variants").at(0).at("not_compiled").get<std::string>(), "NVRTC is needed"));
  const json worst = explained.at("variants").at(0).at("candidates").back().at("plan");
  const json choice = {
      {"hash", explained.at("hash")}, {"target", "sm_90a"}, {"first_row", 0}, {"plan", worst}};
  write_file(kernjit / "tuning.json", json{{"format", 1}, {"choices", json::array({choice})}}.dump());
  EXPECT_EQ(report({"explain", "spec.json", "--tuning", "tuning.json"}).at("variants").at(0).at("plan"),
            worst);
}

TEST_F(Commands, PrecompileFillsTheCacheForEachTarget) {
  const json cold = report({"precompile", "spec.json", "--target", "sm_90a", "-j", "2"});
  const int variants = cold.at("kernels");
  ASSERT_GT(variants, 0);
  EXPECT_EQ(cold, (json{{"kernels", variants}, {"compiled", variants}, {"cached", 0}, {"failed", 0}}));
  EXPECT_EQ(report({"precompile", "spec.json", "spec.json", "--target", "sm_89,sm_90a"}),
            (json{{"kernels", 2 * variants}, {"compiled", variants}, {"cached", variants}, {"failed", 0}}));
}

TEST_F(Commands, PrecompileGoesOnPastABadSpecAndEndsWithStatus2) {
  write_file(kernjit / "model.json", R"({"kernels": [{"op": "nothing"}, )" + std::string(kSpec) + "]}");
  const Outcome outcome =
      kernjit({"precompile", "model.json", "absent.json", "--target", "sm_90a", "--json"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(holds(outcome.err, "model.json: $.kernels[0].op"));
  EXPECT_TRUE(holds(outcome.err, "absent.json: No such file"));
  EXPECT_EQ(json::parse(outcome.out).at("failed"), 2);
  EXPECT_GT(json::parse(outcome.out).at("compiled"), 0);
}

TEST_F(Commands, C6C8AMovedProgramAndCacheHitWithNoCompiler) {
  const Words precompile = {"precompile", "spec.json", "--target", "sm_90a"};
  const json cold = report(precompile);
  kernjit.executable = kernjit / "moved-kernjit";
  fs::copy_file(Program::path(), kernjit.executable);
  fs::rename(kernjit / "cache", kernjit / "moved-cache");
  kernjit.environment["KERNJIT_NVRTC"] = "absent.so";
  kernjit.environment["PATH"] = "";

  const Outcome miss = kernjit(precompile);
  EXPECT_EQ(miss.status, 1);
  EXPECT_TRUE(holds(miss.err, "NVRTC is needed"));
  kernjit.environment["KERNJIT_CACHE_DIR"] = "moved-cache";
  EXPECT_EQ(report(precompile).at("cached"), cold.at("kernels"));
}

TEST_F(Commands, DoctorSaysWhatIsFoundAndWhatIsLacking) {
  const json host = report({"doctor"});
  EXPECT_EQ(host.at("nvrtc").at("found"), true);
  EXPECT_EQ(host.at("gpu").at("found"), false);
  EXPECT_EQ(host.at("llvm").at("found"), why_unavailable("cpu").empty());
  EXPECT_EQ(host.at("cache").at("found"), true);
  EXPECT_FALSE(fs::exists(kernjit / "cache"));

  kernjit.environment = {{"KERNJIT_NVRTC", "absent.so"}, {"HOME", ""}, {"XDG_CACHE_HOME", ""}};
  const std::string text = succeed({"doctor"}).out;
  EXPECT_TRUE(holds(text, "NVRTC is needed"));
  EXPECT_TRUE(holds(text, "set KERNJIT_CACHE_DIR or HOME"));
}

}  // namespace
}  // namespace jit::test
