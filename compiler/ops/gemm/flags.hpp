#pragma once

namespace jit {

// The keys of a GEMM that are true or false, and false by default.
struct GemmFlags {
  bool accumulate = false;        // Add to `out`.
  bool fast_accum = false;        // Leave the sums in the tensor cores over all of K.
  bool batch_invariant = false;   // Give a row the same bits at any M.
  bool constant_weights = false;  // Load b before the previous kernel has ended.
};

// A row is all that reads a flag, puts it into the canonical form, and hands it to the kernels.
struct GemmFlag {
  const char* key;
  bool GemmFlags::* member;
  const char* constant;
};

inline constexpr GemmFlag kGemmFlags[] = {
    {"accumulate", &GemmFlags::accumulate, "kAccumulate"},
    {"fast_accum", &GemmFlags::fast_accum, "kFastAccum"},
    {"batch_invariant", &GemmFlags::batch_invariant, "kBatchInvariant"},
    {"constant_weights", &GemmFlags::constant_weights, "kConstantWeights"},
};

}  // namespace jit
