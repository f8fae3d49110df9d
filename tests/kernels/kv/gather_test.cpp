#include "tests/kernels/kv/fixture.hpp"

namespace jit::test {
namespace {

using enum DType;
using tools::HostTensors;

class KvGatherTest : public KvFixture {
 protected:
  // Gathers from full, random caches. Row i must hold slot i of `slots`, or zeros if that is padding.
  static void check(const KvCase& c, const Kernel& kernel, HostTensors inputs, const Extents& rows,
                    const std::vector<double>& slots, const LaunchOptions& options = {}) {
    SCOPED_TRACE(kernel.spec().canonical());
    inputs.merge(c.full_caches());
    const HostTensors expected = kv_gather_of(c, inputs, rows, slots);
    for (const auto& [name, wanted] : expected) inputs[name] = poisoned(wanted.dtype, wanted.shape);
    const HostTensors outputs = tools::run_kernel(kernel, inputs, options);
    for (const auto& [name, wanted] : expected) EXPECT_TRUE(outputs.at(name).bytes == wanted.bytes) << name;
  }

  // Sequences of 20, 0, 3 and 33 tokens. The third has a bad entry, and the last outruns the table.
  static HostTensors sequences() {
    return {{"block_table", tensor_of(i32, {4, 2}, {4, 1, 99, -1, -7, 0, 2, 3})},
            {"seq_lens", tensor_of(i32, {4}, {20, -2, 3, 33})}};
  }
  static double slot_of(int sequence, int token) {
    if (sequence == 0 && token < 20) return token < 16 ? 64 + token : token;
    return sequence == 3 && token < 32 ? 32 + token : -1;
  }
  static constexpr std::string_view kTable = R"("block_table": {"shape": ["S", "columns"]})";
};

TEST_P(KvGatherTest, SlotsFromEveryKindOfCacheAndScale) {
  for (const KvCase& c : kv_cache_cases()) {
    const HostTensor slots = c.write_inputs().at("slots");
    check(c, runtime().get_kernel(c.gather_spec(R"("M")", R"("slots": {})")), {{"slots", slots}}, slots.shape,
          values_of(slots));
  }
}

TEST_P(KvGatherTest, EveryPlanOnAnyNumberOfSms) {
  for (const KvCase& c :
       {KvCase{.heads = 9, .v_channels = 20, .layout = "hnd"}, KvCase{.heads = 5, .shuffle = true}}) {
    const HostTensor slots = c.write_inputs().at("slots");
    for (const auto& [plan, kernel] : every_plan(c.gather_spec(R"("M")", R"("slots": {})"))) {
      SCOPED_TRACE(plan);
      for (const int max_sms : {0, 1})
        check(c, kernel, {{"slots", slots}}, slots.shape, values_of(slots), {.max_sms = max_sms});
    }
  }
}

TEST_P(KvGatherTest, PaddedSequencesEndInZeros) {
  std::vector<double> slots(size_t{4} * 35);
  for (int row = 0; row < 4 * 35; ++row) slots[row] = slot_of(row / 35, row % 35);
  for (const KvCase& c : {KvCase{.layout = "packed"}, KvCase{.shuffle = true, .scale_per = "token_head"}})
    check(c, runtime().get_kernel(c.gather_spec(R"("S", "L")", kTable)), sequences(), {4, 35}, slots);
}

TEST_P(KvGatherTest, PackedSequencesBeginAtTheirStarts) {
  HostTensors inputs = sequences();
  inputs["seq_starts"] = tensor_of(i32, {4}, {1, 23, 23, 26});
  std::vector<double> slots(60, -1);
  for (int token = 0; token < 22; ++token) slots[1 + token] = slot_of(0, token);
  for (int token = 0; token < 34; ++token) slots[26 + token] = slot_of(3, token);
  const KvCase c{.dtype = f32, .scale_per = "head"};
  check(c, runtime().get_kernel(c.gather_spec(R"("M")", kTable)), inputs, {60}, slots);
}

KJ_TEST_ON_EACH_TARGET(KvGatherTest);

}  // namespace
}  // namespace jit::test
