#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <tuple>

#include <fmt/format.h>

#include "compiler/ops/kv/write.hpp"

namespace jit {
namespace {

using Part = KvWrite::Part;

constexpr int kWarp = 32;
constexpr int kMostSharedBytes = 96 << 10;  // That a block can have on every target.
constexpr i64 kFewTokens = 256;             // Up to here latency counts for more than bandwidth.
constexpr int kTokensAhead = 512;           // Of a prefetch: a few microseconds of work.

// What the candidates differ in. None of it changes the result's bits.
struct Choice {
  int heads = 1;  // That a group of lanes takes in turn.
  int threads = 1;
};

// How a part is spread over a warp. templates/kv/cuda/kv_share.cuh, kv_task.cuh and kv_write.cuh explain the
// terms.
struct Spread {
  int run = 0, group = 0, duos = 0, rows = 0;
  int tokens = 0;       // Of one warp.
  int across = 0;       // Warps that share those tokens.
  int inbox_bytes = 0;  // Of one warp.
  int tile_pitch = 0;   // Bytes for each token; 0 if the part has no tile.

  int warp_bytes() const { return static_cast<int>(round_up(inbox_bytes + tokens * tile_pitch, 128)); }

  Spread(const Part& part, const Choice& choice) : run(std::gcd(part.channels, kPack)) {
    // No run may straddle a boundary of the norm or of RoPE.
    if (part.norm) run = std::gcd(run, std::gcd(part.norm->begin, part.norm->end));
    if (part.rope) run = std::gcd(run, std::gcd(part.rope->begin, part.rope->pairs));
    const auto all_duos = static_cast<unsigned>(ceil_div(part.channels / run, 2));
    group = std::min(static_cast<int>(std::bit_ceil(all_duos)), kWarp);
    duos = static_cast<int>(ceil_div(all_duos, group));
    tokens = kWarp / group;
    rows = std::min(choice.heads, part.heads);
    across = static_cast<int>(ceil_div(part.heads, rows));
    if (part.cache && part.cache->order == KvCache::Order::shuffled_v) {
      tokens = std::max(tokens, part.cache->shuffle_width());
      rows = tokens * group / kWarp;
      across = part.heads;
      // An odd number of words, so that the tokens fall in different banks.
      tile_pitch =
          4 * static_cast<int>(ceil_div(i64{part.channels} * size_of(part.cache->data.dtype), 4) | 1);
    }
    inbox_bytes = rows * 2 * duos * kWarp * run * size_of(part.in.dtype);
  }
};

void describe_norm(Launch& launch, const KvWrite::Norm& norm) {
  launch.constant("kEps", norm.eps);
  launch.constant("kOnePlus", norm.one_plus);
  launch.constant("kNormBegin", norm.begin);
  launch.constant("kNormEnd", norm.end);
  launch.view("weight", norm.weight);
}

// A part without RoPE gets these too, as a rotation of no pairs.
void describe_rope(Launch& launch, const KvWrite::Rope& rope) {
  launch.constant("kNeox", rope.neox);
  launch.constant("kRopeBegin", rope.begin);
  launch.constant("kPairs", rope.pairs);
  launch.constant("kAxes", rope.sections ? 3 : 1);
  if (rope.pairs == 0) return;
  launch.view("cos_sin", rope.cos_sin);
  launch.view("positions", rope.positions.with_rank(2));
  if (!rope.sections) return;
  launch.constant("kInterleaved", rope.interleaved);
  for (size_t axis = 0; axis < 3; ++axis)
    launch.constant(fmt::format("kSection{}", axis), (*rope.sections)[axis]);
}

// What both targets need.
Launch describe(const KvWrite& op, const Part& part) {
  Launch launch;
  launch.type("In", part.in.dtype);
  launch.constant("kHeads", part.heads);
  launch.constant("kChannels", part.channels);
  launch.constant("kNorm", part.norm.has_value());
  launch.constant("kRope", part.rope.has_value());
  launch.constant("kCached", part.cache.has_value());
  launch.constant("kHasOut", part.out.has_value());
  launch.constant("kDivides", op.divides);
  launch.view("in", part.in);
  if (part.out) launch.view("out", *part.out);
  if (part.norm) describe_norm(launch, *part.norm);
  describe_rope(launch, part.rope.value_or(KvWrite::Rope()));
  if (part.cache) {
    launch.view("slots", op.slots);
    part.cache->describe(launch);
  } else {
    launch.type("Code", part.in.dtype);
    launch.enumerator("kOrder", "Order", "plain");
    launch.enumerator("kScales", "Scales", "none");
  }
  return launch;
}

// As a struct of its own, so that one template serves q, k and v.
void add(Launch& launch, const Part& part, const Launch& members) {
  if (part.in.name == "q") launch.add("queries", member::Part{"Queries", members.members});
  if (part.in.name == "k") launch.add("keys", member::Part{"Keys", members.members});
  if (part.in.name == "v") launch.add("values", member::Part{"Values", members.members});
}

Launch begin(const KvWrite& op, std::string file) {
  Launch launch{.file = std::move(file), .work = op.rows()};
  launch.constant("kHasQueries", !op.parts.back().cache);
  launch.constant("kHasValues", op.parts.size() > 1 && op.parts[1].cache);
  return launch;
}

Plan cpu_plan(const KvWrite& op) {
  Launch launch = begin(op, "kv/cpu/kv_write.hpp");
  for (const Part& part : op.parts) add(launch, part, describe(op, part));
  return {.launches = {launch}};
}

// Adds the width of each access, and says which fall short.
void describe_widths(Launch& launch, const KvWrite& op, const Part& part, const Spread& spread, Plan& plan) {
  if (spread.run < kPack) {
    plan.slow_because.push_back(fmt::format(
        "{} moves {} channels at a time: {} need the head size, half the width of cos_sin and the ends of "
        "\"channels\" to be multiples of that",
        part.in.name, spread.run, kPack));
  }
  const auto width = [&](const char* name, const Operand& operand, int aligned) {
    launch.constant(name, std::gcd(aligned, spread.run));
    if (aligned >= std::min(spread.run, 16 / size_of(operand.dtype))) return;
    std::string reason = fmt::format(
        "{} is accessed {} bytes at a time: 16 need contiguous channels, and its address and strides to be "
        "multiples of 16 bytes (\"multiple_of\" promises that of a name)",
        operand.name, aligned * size_of(operand.dtype));
    if (std::ranges::count(plan.slow_because, reason) == 0) plan.slow_because.push_back(std::move(reason));
  };
  width("kInWidth", part.in, part.in.aligned_elements(op.dims));
  if (part.out) width("kOutWidth", *part.out, part.out->aligned_elements(op.dims));
  if (part.rope) width("kTableWidth", part.rope->cos_sin, part.rope->cos_sin.aligned_elements(op.dims));
  if (part.cache && spread.tile_pitch == 0)
    width("kCacheWidth", part.cache->data, part.cache->aligned_channels(op.dims));
}

// Whether `part` can run k's code up to the store: it is loaded as k is, and transformed as k is or not at
// all. Strides, numbers of heads and the cache's order may differ.
bool follows_keys(const KvWrite& op, const Part& part, const Choice& choice) {
  const auto load = [&](const Part& of) {
    const int run = Spread(of, choice).run;
    return std::tuple(of.in.dtype, of.channels, run, std::gcd(of.in.aligned_elements(op.dims), run));
  };
  const auto transform = [](const Part& of) {
    return std::pair(of.norm ? std::optional(of.norm->weight.dtype) : std::nullopt, of.rope.has_value());
  };
  const Part& keys = op.parts.front();
  return load(part) == load(keys) && (!(part.norm || part.rope) || transform(part) == transform(keys));
}

int warp_bytes(const KvWrite& op, const Choice& choice) {
  int bytes = 0;
  for (const Part& part : op.parts) bytes = std::max(bytes, Spread(part, choice).warp_bytes());
  return bytes;
}

// On an SM. Left to itself, ptxas spills a little to reach the next step of occupancy.
int resident_threads(const KvWrite& op, const Plan& plan) {
  const bool lean = std::ranges::all_of(op.parts, [](const Part& part) {
    const bool lean_rope = !part.rope || (!part.rope->sections && part.rope->cos_sin.dtype == DType::bf16);
    return part.in.dtype == DType::bf16 && lean_rope;
  });
  return lean && plan.slow_because.empty() ? 1024 : 640;  // Each has 64 or 96 registers.
}

Plan cuda_plan(const KvWrite& op, const Choice& choice) {
  int stripe_tokens = 1;
  for (const Part& part : op.parts) stripe_tokens = std::max(stripe_tokens, Spread(part, choice).tokens);

  Plan plan;
  Launch launch = begin(op, "kv/cuda/kv_write.cuh");
  int stripe_warps = 0;
  bool long_heads = false;
  for (const Part& part : op.parts) {
    const Spread spread(part, choice);
    const int warps = stripe_tokens / spread.tokens * spread.across;
    long_heads |= spread.duos > 1;

    Launch members = describe(op, part);
    members.constant("kRun", spread.run);
    members.constant("kGroup", spread.group);
    members.constant("kDuos", spread.duos);
    members.constant("kRows", spread.rows);
    members.constant("kTokens", spread.tokens);
    members.constant("kFirstWarp", stripe_warps);
    members.constant("kWarps", warps);
    members.constant("kFollowsKeys", follows_keys(op, part, choice));
    members.constant("kInboxBytes", spread.inbox_bytes);
    members.constant("kTilePitch", spread.tile_pitch);
    describe_widths(members, op, part, spread, plan);
    add(launch, part, members);
    stripe_warps += warps;
  }
  const Extent warps = ceil_div(op.rows(), stripe_tokens) * stripe_warps;
  launch.threads = choice.threads;
  launch.blocks_per_sm = long_heads ? 1 : resident_threads(op, plan) / choice.threads;
  launch.work = ceil_div(warps, choice.threads / kWarp);
  launch.shared_bytes = choice.threads / kWarp * warp_bytes(op, choice);
  launch.constant("kWarpBytes", warp_bytes(op, choice));
  launch.constant("kTokensAhead", choice.heads > 1 ? kTokensAhead : 0);
  launch.constant("kStripeTokens", stripe_tokens);
  launch.constant("kStripeWarps", stripe_warps);
  launch.extent("warps", warps);
  plan.launches = {std::move(launch)};
  return plan;
}

// With few tokens, one head for each group gives the shortest chain. With many, two heads share the
// angles and keep more loads in flight.
double cost(const Choice& choice, RowRange rows) {
  const Choice best = {rows.max <= kFewTokens ? 1 : 2, 128};
  const auto distance = [](double a, double b) { return std::abs(std::log2(a / b)); };
  return distance(choice.heads, best.heads) + distance(choice.threads, best.threads) / 4;
}

}  // namespace

std::vector<i64> KvWrite::row_limits(Target target) const {
  return target == Target::cpu ? std::vector<i64>() : std::vector{kFewTokens};
}

std::vector<Candidate> KvWrite::candidates(Target target, RowRange rows) const {
  if (target == Target::cpu) return {{"tokens", 0, [this] { return cpu_plan(*this); }}};
  int most_heads = 1;
  for (const Part& part : parts) most_heads = std::max(most_heads, part.heads);
  std::vector<Candidate> candidates;
  for (int heads = 1; heads <= 8 && heads < 2 * most_heads; heads *= 2) {
    for (const int threads : {32, 64, 128, 256}) {
      const Choice choice{heads, threads};
      if (threads / kWarp * warp_bytes(*this, choice) > kMostSharedBytes) continue;
      if (threads == kWarp && 2 * warp_bytes(*this, choice) <= kMostSharedBytes) continue;  // A last resort.
      candidates.push_back({fmt::format("heads={} threads={}", heads, threads), cost(choice, rows),
                            [=, this] { return cuda_plan(*this, choice); }});
    }
  }
  return candidates;
}

}  // namespace jit
