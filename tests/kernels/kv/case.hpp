#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/support/tensors.hpp"
#include "tools/kernjit/run/run.hpp"

namespace jit::test {

// One configuration of the KV ops: its spec, and inputs for it.
struct KvCase {
  struct Range {
    int begin = 0, end = 0;
  };

  static constexpr int kPositions = 50;

  int tokens = 37;
  int q_heads = 5;  // 0 leaves q out.
  int heads = 3;
  int channels = 64;
  int v_channels = channels;  // 0 leaves v out.
  DType dtype = DType::bf16;
  DType q_dtype = dtype, v_dtype = dtype, weight_dtype = dtype;
  DType table_dtype = dtype;
  DType index_dtype = DType::i64;
  bool scattered = false;  // Nothing contiguous and nothing aligned.

  std::optional<Range> norm = Range{0, channels};
  float eps = 1e-3F;
  bool one_plus = false;
  bool norm_k_only = false;
  std::optional<Range> rope = Range{0, channels};
  bool gptj = false;
  bool rope_k_only = false;
  std::vector<int> sections;
  bool interleaved = false;

  DType cache_dtype = DType::e4m3;
  int block_size = 16;  // 0 is unpaged.
  std::string layout;
  bool shuffle = false;
  std::string scale_per = "tensor";
  std::string v_scale_per = scale_per;
  bool divides = false;
  int padding_slot = -1;
  bool in_place = false;
  bool return_kv = false;
  bool consecutive = false;  // Slots in order, from the middle of a block.

  std::int64_t capacity() const;  // In slots.
  bool is_live(double slot) const;
  int channels_of(const std::string& part) const { return part == "v" ? v_channels : channels; }
  DType dtype_of(const std::string& part) const {
    return part == "k" ? dtype : part == "v" ? v_dtype : q_dtype;
  }
  std::string scale_per_of(const std::string& part) const { return part == "v" ? v_scale_per : scale_per; }
  std::vector<std::string> cached_parts() const;
  Extents cache_shape(const std::string& part) const;
  // The place of an element in the cache's logical shape, and of a scale in its operand.
  std::int64_t cache_index(const std::string& part, std::int64_t slot, int head, int channel) const;
  std::int64_t scale_index(const std::string& part, std::int64_t slot, int head) const;

  // The keys that the ops on a cache share.
  std::string cache_keys() const;
  std::string write_spec() const;
  // Outputs are among them, poisoned. Some slots are padding, of each kind.
  tools::HostTensors write_inputs(unsigned seed = 1) const;
  // `rows` is the shape of k without its heads and channels, and `lookup` has the keys that pick tokens.
  std::string gather_spec(std::string_view rows, std::string_view lookup) const;
  // Random caches and scales.
  tools::HostTensors full_caches() const;
};

// What the kernel tests run and the compile test compiles: between them, every path of the templates.
std::vector<KvCase> kv_transform_cases();
std::vector<KvCase> kv_cache_cases();

}  // namespace jit::test
