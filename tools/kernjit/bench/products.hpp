#pragma once

#include <cstdint>
#include <random>
#include <string>

#include <jit/kernel.hpp>
#include <jit/ops.hpp>

#include "tools/kernjit/bench/cublaslt.hpp"

namespace jit::tools {

struct Recipe {
  std::string_view name;
  LtScale a, b;
  bool fast_accum;
  std::string_view preset;  // That quantizes the activations.
};

const Recipe& find_recipe(std::string_view name);

// Of weights that take the place of a recipe's.
struct WeightFormat {
  std::string_view name;
  std::optional<PackingSpec> packing;  // With no shape.
  ScaleSpec scale = {};  // Of FP8 weights, in blocks of 32 columns. Tokens' blocks are then as wide.
};

const WeightFormat& find_format(std::string_view name);

// A GEMM to time.
struct Product {
  std::string recipe;
  i64 m = 0, n = 0, k = 0;
  i64 batches = 0;       // None for a plain matrix.
  bool stacked = false;  // The batches are groups, and divide the m rows unevenly.
  bool constant_weights = false;
  bool plain_scales = false;     // Block scales are row-major, and not in the gemm layout.
  bool weight_gradient = false;  // It adds to float32.
  std::string format = {};       // Of the weights, if they are not the recipe's.
  bool wide_tokens = false;      // They are bf16, with no scale.
  std::string epilogue = {};     // A name in kEpilogues, such as "residual", or none.

  bool operator==(const Product&) const = default;
  double flops() const;
  // With M named, as a user's would be, and bounded to the one value.
  GemmSpec spec() const;
  // With all of B, M, N and K named, so that one binary of a plan serves any product of this kind. With a
  // format or an epilogue it is spec(), since those need fixed shapes.
  GemmSpec spec_of_kind() const;
  DimValues dims_of_kind() const;
};

// Log-uniform from `least` to `most`, within part `part` of `count` equal parts of that range.
i64 draw_rows(std::mt19937_64& random, int part, int count, i64 least, i64 most);

// Draws linear layers of public models, at tensor parallelism 1 to 8. A seed gives the same ones everywhere.
class LayerDraw {
 public:
  explicit LayerDraw(std::uint64_t seed) : random_(seed) {}

  // Rows are log-uniform from `least` to `most`, with one from each of `count` equal parts of that range.
  std::vector<Product> products(const Product& kind, int count, i64 least, i64 most);

 private:
  std::mt19937_64 random_;
};

}  // namespace jit::tools
