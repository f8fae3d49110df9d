#include <cmath>

#include <fmt/format.h>

#include "tests/kernels/attention/fixture.hpp"

namespace jit::test {
namespace {

using enum DType;

class AttentionKeys : public AttentionFixture {};

// Rows or elements `first` to `first + count` of a tensor.
HostTensor slice(HostTensor tensor, size_t first, size_t count) {
  const size_t bytes = tensor.bytes.size() / tensor.shape[0];
  tensor.bytes = tensor.bytes.substr(first * bytes, count * bytes);
  tensor.shape[0] = static_cast<std::int64_t>(count);
  return tensor;
}

TEST_P(AttentionKeys, WithoutStartsEachSequenceHasOneRow) {
  check({.sequences = decode(), .has_starts = false});
  check({.sequences = decode(), .has_starts = false, .rows_after = 3});
}

TEST_P(AttentionKeys, ManySequences) {
  AttentionCase c{.kv_heads = 1, .channels = 64};
  for (int s = 0; s < (on_gpu() ? 1100 : 70); ++s)
    c.sequences.push_back({s % 50 == 7 ? 9 : 1, 9 + s * 37 % 150});
  check(c);
}

TEST_P(AttentionKeys, ALongPrefill) {
  const int rows = on_gpu() ? 2200 : 150;
  for (const DType cache_dtype : {e4m3, bf16})
    check({.sequences = {{rows, rows + 37}}, .kv_heads = 1, .cache_dtype = cache_dtype, .q_deviation = 3});
}

TEST_P(AttentionKeys, QMayBeAViewOfAProjection) {
  const AttentionCase c{.sequences = mixed()};
  std::string spec = c.spec(R"(, "out": {"strides": [1152, 144, 1]})");
  spec.insert(spec.find("\"dtype\""), R"("strides": [1536, 128, 1], )");
  const HostTensors inputs = c.inputs();
  const AttentionReference reference(c, inputs);
  for (const auto& [name, kernel] : every_plan(spec, c.rows()))
    EXPECT_TRUE(reference.matches(tools::run_kernel(kernel, inputs))) << name;
}

TEST_P(AttentionKeys, SoftmaxScale) { check_batches({.softmax_scale = 0.21F}); }

TEST_P(AttentionKeys, NotCausal) {
  check_batches({.causal = false});
  check_batches({.channels = 64, .cache_dtype = bf16, .causal = false, .window = 40});
}

// The case puts NaN in the blocks before the window.
TEST_P(AttentionKeys, Window) {
  check_batches({.window = 50});
  check_batches({.cache_dtype = bf16, .page = 64, .window = 128});
  check_batches({.channels = 64, .scale_per = "token_head", .window = 1});
}

TEST_P(AttentionKeys, SinksAndLse) {
  check_batches({.group = 8, .channels = 64, .sinks = true});
  check_batches({.cache_dtype = bf16, .lse = true});
  check_batches({.sinks = true, .lse = true});
}

TEST_P(AttentionKeys, ASoftCap) {
  check_batches({.channels = 256, .lse = true, .score = kSoftCap, .q_deviation = 4});
  check_batches({.cache_dtype = bf16, .score = kSoftCap, .q_deviation = 4});
}

TEST_P(AttentionKeys, ALongScore) {
  constexpr int kTerms = 20;
  std::string text = "s";
  for (int i = 1; i <= kTerms; ++i) text += " + tanh(s - " + std::to_string(i) + ") / 32";
  check_batches({.score = {text, [](const AttentionCase::Variables& at) {
                             double logit = at.s;
                             for (int i = 1; i <= kTerms; ++i) logit += std::tanh(at.s - i) / 32;
                             return logit;
                           }}});
}

TEST_P(AttentionKeys, AlibiSeesTheScaledProduct) {
  check_batches({.scale_per = "token_head", .lse = true, .score = kAlibi});
}

TEST_P(AttentionKeys, AScoreOfMinusInfinityHidesAKey) {
  const auto value = [](auto& v) { return v.kv_pos >= 70 ? v.s : -INFINITY; };
  check_batches({.lse = true, .score = {"s + log(kv_pos >= 70)", value}});
}

TEST_P(AttentionKeys, MasksOverPositions) {
  check_batches({.lse = true, .mask = kChunks});
  check_batches({.channels = 64, .cache_dtype = bf16, .causal = false, .mask = kStripes});
}

TEST_P(AttentionKeys, ScoreAndMaskWithInputs) {
  check_batches({.group = 7, .window = 90, .sinks = true, .lse = true, .score = kAlibi, .mask = kReach});
}

TEST_P(AttentionKeys, PeakedLogits) {
  for (const DType cache_dtype : {e4m3, bf16}) {
    for (const double deviation : {4, 12})
      check_batches({.cache_dtype = cache_dtype, .q_deviation = deviation});
  }
}

// Errors of one sign no longer cancel, so lost mass shows.
TEST_P(AttentionKeys, ValuesOfOneSign) {
  for (const DType cache_dtype : {e4m3, bf16})
    check_batches({.cache_dtype = cache_dtype, .q_deviation = 3, .v_mean = 5});
}

// Each row is then the mean of the values that it sees, and its lse counts them.
TEST_P(AttentionKeys, ZerosInQAndK) {
  check_batches({.lse = true, .q_deviation = 0});
  check_batches({.lse = true, .k_deviation = 0});
  check_batches({.cache_dtype = bf16, .window = 77, .lse = true, .q_deviation = 0, .k_deviation = 0});
}

TEST_P(AttentionKeys, ARecipeGivesWhatQuantizeMakesOfTheResult) {
  for (const auto& [recipe, sequences] : {std::pair{"vllm_group", decode()}, {"te_current", mixed()}}) {
    const AttentionCase c{.sequences = sequences, .rows_after = 2, .lse = true};
    HostTensors inputs = c.inputs();
    inputs.erase("out");
    const std::string key = fmt::format(R"(, "recipe": "{}")", recipe);
    const std::string quantize =
        R"({"op": "quantize", "x": {"dtype": "bf16", "shape": ["T", 1024]})" + key + '}';
    const auto plain = every_plan(c.spec(), c.rows());
    for (const auto& [name, kernel] : every_plan(c.spec(key), c.rows())) {
      HostTensors wide = tools::run_kernel(plain.at(name), inputs);
      wide["out"].shape = {c.rows(), 1024};
      HostTensors cast = run(quantize, {{"x", wide["out"]}});
      const HostTensors expected = {{"out", cast["q"]}, {"out_scale", cast["scale"]}, {"lse", wide["lse"]}};
      EXPECT_TRUE(tools::run_kernel(kernel, inputs) == expected) << recipe << ", " << name;
    }
  }
}

TEST_P(AttentionKeys, BitsDoNotDependOnTheGridOrTheRun) {
  for (const Sequences& sequences : {decode(), speculation(), mixed()}) {
    const AttentionCase c{.sequences = sequences, .sinks = true, .lse = true};
    const HostTensors inputs = c.inputs();
    for (const auto& [name, kernel] : every_plan(c.spec(), c.rows())) {
      const HostTensors first = tools::run_kernel(kernel, inputs);
      for (const int max_sms : {0, 1, 7})
        EXPECT_TRUE(tools::run_kernel(kernel, inputs, {.max_sms = max_sms}) == first)
            << name << ", " << max_sms;
    }
  }
}

TEST_P(AttentionKeys, BatchInvariantRowsAreThoseOfTheSequenceAlone) {
  for (const DType cache_dtype : {e4m3, bf16}) {
    AttentionCase c{.sequences = mixed(), .cache_dtype = cache_dtype, .lse = true, .batch_invariant = true};
    c.sequences.push_back({1, on_gpu() ? 20'000 : 300});
    HostTensors inputs = c.inputs();
    check(c, inputs);
    const HostTensors together = run(c.spec(), inputs);
    std::erase_if(inputs, [&](const auto& input) { return together.contains(input.first); });
    for (size_t s = 0, first = 0; s < c.sequences.size(); first += c.sequences[s++].rows) {
      const int rows = c.sequences[s].rows;
      HostTensors alone = inputs;
      alone["q"] = slice(alone["q"], first, rows);
      alone["q_starts"] = tensor_of(i32, {2}, {0, 1.0 * rows});
      for (const char* name : {"block_table", "seq_lens"}) alone[name] = slice(alone[name], s, 1);
      for (const auto& [name, tensor] : run(c.spec(), alone))
        EXPECT_TRUE(tensor == slice(together.at(name), first, rows)) << name << " of sequence " << s;
    }
  }
}

KJ_TEST_ON_EACH_TARGET(AttentionKeys);

}  // namespace
}  // namespace jit::test
