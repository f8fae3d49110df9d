#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <jit/ops.hpp>
#include <jit/runtime.hpp>

#include "tools/kernjit/bench/timing.hpp"
#include "tools/kernjit/bench/workload.hpp"

namespace jit::tools {

// What a case's functions work with.
struct Trial {
  Runtime& runtime;
  Gpu& gpu;
  Workload& workload;
};

// Who a lead-in is for: our kernel with or without overlapping launches, or its rival.
enum class Lead : std::uint8_t { serial, overlapped, rival };

struct Case {
  std::string shape;
  // The row dimension is named, as a user's would be. Every name is bounded to the one value to time.
  Spec spec;
  i64 tokens = 0;  // If the suite is reported against them.
  double flops = 0;
  i64 bytes = 0;  // That must cross the memory bus; 0 counts every operand once.

  // Optional: changes the random operands.
  std::function<void(const Trial&)> prepare;
  // After one launch on set 0. Returns the relative error, or throws an Error.
  std::function<double(const Trial&)> check;
  // Optional: work that is timed with the kernel and with its rival, ahead of each.
  std::function<Step(const Trial&, Lead)> lead_in;
  // The fastest one counts. Left out, the rival is a copy that moves as many bytes.
  std::function<std::vector<Step>(const Trial&)> rivals;
  // Where `rivals` gives none, the rival may be a line: this start, and then `bytes` at the speed of a copy.
  std::optional<double> line_start_us;
  std::string group;  // Of the suite's rows that share a mean, if not all do.
};

inline std::vector<Step> no_rivals(const Trial& /*trial*/) { return {}; }
// Another kernel of ours as the rival, on operands of its own.
decltype(Case::rivals) own_kernel(const Spec& spec);

struct Suite {
  std::string name;
  std::vector<Case> cases;
  bool in_all = true;
};

std::vector<Suite> quantize_suites();
std::vector<Suite> gemm_suites(std::uint64_t seed);
std::vector<Suite> kv_suites();
std::vector<Suite> attention_suites(std::uint64_t seed);
std::vector<Suite> mlp_suites();
std::vector<Suite> epilogue_suites();
std::vector<Suite> parts_suites();
std::vector<Suite> moe_suites(std::uint64_t seed);
std::vector<Suite> packed_suites(std::uint64_t seed);

// Against cuBLASLt.
struct Product;
Case gemm_case(const Product& product);

// Rowwise with fast accumulation, against cuBLASLt.
Case rowwise_gemm(i64 m, i64 n, i64 k);
// Its spec, to add keys to.
GemmSpec rowwise_spec(i64 m, i64 n, i64 k);

// Products that the user lists: every combination, under each recipe.
struct GemmList {
  std::vector<i64> batches, m, n, k;
  std::vector<std::string> recipes = {"rowwise"};
  std::string named_shapes;
  bool with_quantize = false;
};
Suite listed_gemms(const GemmList& list);

struct Row {
  std::string suite, shape, group;
  i64 tokens = 0;
  Timing ours, rival;      // A rival's time is 0 where there is none.
  double serial_us = 0;    // Ours, with no overlap between launches.
  double burst_ratio = 0;  // From short replays, also where the times are sustained ones.
  double flops = 0, bytes = 0, error = 0;

  double ratio() const { return rival.us / ours.us; }
};

Row measure(Runtime& runtime, Gpu& gpu, const std::string& suite, const Case& which, double copy_tb_per_s);

// GEMMs beside cuBLASLt, while another stream holds some SMs.
std::vector<Row> measure_shared(Runtime& runtime, Gpu& gpu);

// What the host spends on compiling, finding and launching the first kernel of each suite.
std::vector<Row> measure_host(Gpu& gpu, const std::vector<Suite>& suites);

}  // namespace jit::tools
