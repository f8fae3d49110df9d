#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/kernels/kv/case.hpp"

namespace jit::test {

// One configuration of attention: its spec, and inputs for it.
struct AttentionCase {
  struct Sequence {
    int rows = 0, length = 0;
  };
  struct Variables {
    double s = 0, q_pos = 0, kv_pos = 0;
    double slope = 0, reach = 0;  // The inputs, which a spec has if an expression names them.
  };
  struct Formula {
    std::string text;  // Empty for none.
    std::function<double(const Variables&)> value;
  };

  std::vector<Sequence> sequences;
  bool has_starts = true;
  int rows_before = 0, rows_after = 0;  // That belong to no sequence.

  int kv_heads = 2, group = 4;
  int channels = 128, v_channels = channels;
  bool latent = false;
  DType dtype = DType::bf16, cache_dtype = DType::e4m3, index_dtype = DType::i32;
  int page = 16;                    // 0 is unpaged.
  std::string layout = "kv_first";  // With none, the blocks have gaps between them.
  bool shuffle = false;
  bool scattered = false;  // Nothing contiguous and nothing aligned.
  std::string scale_per = "tensor", v_scale_per = scale_per;

  std::optional<float> softmax_scale;
  bool causal = true;
  int window = 0;
  bool sinks = false, lse = false, batch_invariant = false;
  Formula score, mask;

  double q_deviation = 1, k_deviation = 1;  // By default, their product is that of the logits.
  double v_mean = 0;                        // Values deviate from it by 1.
  // NaN in each slot that no query may read, and in its scales. The table's spare columns hold anything.
  bool poison = true;

  int heads() const { return kv_heads * group; }
  int rows() const;
  KvCase cache() const;
  DimValues dims() const;
  // `more` is further keys, each after a comma.
  std::string spec(const std::string& more = "") const;
  // With `out` and `lse`, poisoned.
  tools::HostTensors inputs() const;
};

extern const AttentionCase::Formula kSoftCap, kAlibi, kChunks, kStripes, kReach;

}  // namespace jit::test
