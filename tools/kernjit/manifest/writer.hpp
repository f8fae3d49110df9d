#pragma once

#include <string_view>

#include <nlohmann/json.hpp>

#include "tools/kernjit/manifest/layers.hpp"
#include "tools/kernjit/manifest/scaling.hpp"

namespace jit::tools {

// Writes the spec of each step of a model, less its "dims".
class Writer {
 public:
  // Not the typed specs: they give only the canonical form, which buries what matters among the defaults.
  using Json = nlohmann::ordered_json;

  Writer(const Config& config, const Serving& serving);

  Json quantize(const Linear& linear, const Scaling& scaling) const;
  Json norm_and_quantize(const Linear& linear, const Scaling& scaling, bool residual) const;
  Json pack4(const Linear& linear, const FourBits& weights) const;
  Json gemm(const Linear& linear, const Scaling& scaling) const;
  // It also applies the activation, and writes that as the next GEMM's tokens.
  Json gated_gemm(const Linear& linear, const Scaling& scaling) const;
  Json route(const Experts& experts) const;
  Json moe(const Experts& experts, const Scaling& scaling, bool summed_bias) const;
  Json kv_write(const Heads& heads, const Rope& rope) const;
  // From the q that kv_write gives, for batches that mix decode and prefill. `keys` are from attention_keys.
  Json attention(const Heads& heads, const Json& keys) const;

 private:
  // Amends the FP8 weights `name` of a spec, if the scaling has them in 4 bits or their scales as exponents.
  void as_stored(Json& spec, const std::string& name, const Scaling& scaling) const;
  Json eps() const;
  Json rms_norm(Norm norm) const;
  std::string_view epilogue(bool of_experts) const;
  Json cache(const Heads& heads) const;
  Json paged_caches(const Heads& heads, const Rope& rope) const;
  Json latent_cache(const Heads& heads, const Rope& rope) const;

  const Config& config_;
  const Serving& serving_;
  std::string_view dtype_, kv_dtype_, kv_layout_, kv_scale_rule_;
  int kv_block_;
};

}  // namespace jit::tools
