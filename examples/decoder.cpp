// Generates from a Llama checkpoint, with FP8 weights and a paged FP8 cache. It reads a prompt's token ids
// from each line of stdin, runs all prompts as one batch, and prints the new ids of each on a line.
#include <algorithm>
#include <charconv>
#include <iostream>
#include <sstream>

#include <jit/jit.hpp>

#include "llama.hpp"

using namespace llama;

namespace {

struct Sequence {
  Ids tokens, pages;
  int64_t prompt = 0, end = 0;  // Its length at first, and at most.
  int64_t cached = 0;
};

class Decoder {
 public:
  Decoder(jit::Runtime& runtime, const Checkpoint& checkpoint, int64_t batch, int64_t longest)
      : on_gpu_(runtime.target() != "cpu"),
        columns_((longest + kPage - 1) / kPage),
        model_{checkpoint.config},
        kernels_{runtime, model_},
        weights_(checkpoint, kernels_, kept_, longest) {
    const auto codes = [&] {
      return kept_.tensor(e4m3, {batch * columns_, kPage, model_.kv_heads, model_.channels});
    };
    const auto scales = [&] { return kept_.tensor(f32, {batch * columns_, kPage, model_.kv_heads}); };
    while (caches_.size() < weights_.layers.size()) caches_.push_back({codes(), codes(), scales(), scales()});
  }

  // Runs up to kMostRows tokens that are not yet in the cache, of prompts and of replies alike. A sequence
  // that has no more of them gets its next token. Returns false once all sequences have ended.
  bool step(std::vector<Sequence>& sequences) {
    Ids tokens, positions, slots, table, lengths, starts = {0}, last_rows;
    std::vector<Sequence*> due;
    for (Sequence& s : sequences) {
      if (std::ssize(s.tokens) == s.end || std::ssize(tokens) == kMostRows) continue;
      for (; s.cached < std::ssize(s.tokens) && std::ssize(tokens) < kMostRows; ++s.cached) {
        if (s.cached % kPage == 0) s.pages.push_back(pages_used_++);
        tokens.push_back(s.tokens[s.cached]);
        positions.push_back(s.cached);
        slots.push_back(s.pages.back() * kPage + s.cached % kPage);
      }
      lengths.push_back(s.cached);
      starts.push_back(std::ssize(tokens));
      table.insert(table.end(), s.pages.begin(), s.pages.end());
      table.resize(lengths.size() * columns_);
      if (s.cached == std::ssize(s.tokens)) due.push_back(&s), last_rows.push_back(starts.back() - 1);
    }
    if (tokens.empty()) return false;

    step_.reset();
    const Batch batch = {step_.indices(positions), step_.indices(slots), step_.indices(lengths),
                         step_.indices(starts),
                         step_.tensor(i64, {std::ssize(lengths), columns_}, table.data())};
    const Tensor x = rows_of(weights_.embedding, tokens);
    for (std::size_t i = 0; i < caches_.size(); ++i) run_layer(weights_.layers[i], caches_[i], batch, x);
    const Tensor h =
        call(kernels_.last_norm, {{"x", rows_of(x, last_rows)}, {"weight", weights_.last_gain}}).at("q");
    const Tensor logits = call(kernels_.head, {{"a", h}, {"b", weights_.head}}).at("out");
    step_.wait();

    const nlohmann::json stops = model_.config.value("eos_token_id", nlohmann::json());
    for (int64_t row = 0; Sequence * s : due) {
      const float* first = static_cast<const float*>(logits.data) + row++ * model_.vocabulary;
      s->tokens.push_back(std::max_element(first, first + model_.vocabulary) - first);
      if (std::count(stops.begin(), stops.end(), s->tokens.back()) != 0) s->end = std::ssize(s->tokens);
    }
    return true;
  }

 private:
  struct Cache {
    Tensor k, v, k_scale, v_scale;
  };
  struct Batch {
    Tensor positions, slots, lengths, starts, table;
  };

  // Eight calls. The two GEMMs with `accumulate` add their products to x, the residual stream.
  void run_layer(const Layer& layer, const Cache& cache, const Batch& batch, const Tensor& x) {
    scratch_.reset();
    const Outputs normed = call(kernels_.norm, {{"x", x}, {"weight", layer.attention_gain}});
    const Tensor qkv = multiply(kernels_.qkv, normed, layer.qkv).at("out");
    const auto slice = [&](int64_t first, int64_t heads) {
      return Tensor{static_cast<const std::uint16_t*>(qkv.data) + first,
                    bf16,
                    {x.shape[0], heads, model_.channels},
                    {model_.qkv_width, model_.channels, 1}};
    };
    const auto with_cache = [&](const jit::Kernel& kernel, std::vector<jit::Argument> given) {
      given.insert(given.end(), {{"k_cache", cache.k}, {"k_scale", cache.k_scale}});
      given.insert(given.end(), {{"v_cache", cache.v}, {"v_scale", cache.v_scale}});
      return jit::call(kernel, given, scratch_.allocator());
    };
    const Outputs rotated =
        with_cache(kernels_.kv_write, {{"q", slice(0, model_.heads)},
                                       {"k", slice(model_.q_width, model_.kv_heads)},
                                       {"v", slice(model_.q_width + model_.kv_width, model_.kv_heads)},
                                       {"cos_sin", weights_.cos_sin},
                                       {"positions", batch.positions},
                                       {"slots", batch.slots}});
    const Outputs attended = with_cache(kernels_.attention, {{"q", rotated.at("q_out")},
                                                             {"block_table", batch.table},
                                                             {"seq_lens", batch.lengths},
                                                             {"q_starts", batch.starts}});
    multiply(kernels_.out, attended, layer.out, {{"out", x}});
    const Outputs mlp_input = call(kernels_.norm, {{"x", x}, {"weight", layer.mlp_gain}});
    multiply(kernels_.down, multiply(kernels_.gate_up, mlp_input, layer.gate_up), layer.down, {{"out", x}});
  }

  Outputs call(const jit::Kernel& kernel, std::initializer_list<jit::Argument> given) {
    return jit::call(kernel, given, scratch_.allocator());
  }

  // `a` is the result of a quantize, or the FP8 output of another op.
  Outputs multiply(const jit::Kernel& gemm, const Outputs& a, const Parts& b,
                   std::vector<jit::Argument> given = {}) {
    constexpr std::string_view kNames[][2] = {{"b0", "b0_scale"}, {"b1", "b1_scale"}, {"b2", "b2_scale"}};
    for (const auto& [name, tensor] : a) given.push_back({name.ends_with("scale") ? "a_scale" : "a", tensor});
    for (std::size_t i = 0; i < b.size(); ++i)
      given.insert(given.end(), {{kNames[i][0], b[i].at("q")}, {kNames[i][1], b[i].at("scale")}});
    return jit::call(gemm, given, scratch_.allocator());
  }

  Tensor rows_of(const Tensor& matrix, const Ids& rows) {
    const Tensor heads = {matrix.data, bf16, {matrix.shape[0], model_.width / model_.piece, model_.piece}};
    const Outputs gathered =
        jit::call(kernels_.gather, {{"k_cache", heads}, {"slots", step_.indices(rows)}}, step_.allocator());
    return {gathered.at("k").data, bf16, {std::ssize(rows), model_.width}};
  }

  bool on_gpu_;
  int64_t columns_, pages_used_ = 0;
  Arena kept_{on_gpu_}, step_{on_gpu_}, scratch_{on_gpu_};  // For the whole run, for a step, for a layer.
  Sizes model_;
  Kernels kernels_;
  Weights weights_;
  std::vector<Cache> caches_;
};

Ids read_numbers(const std::string& text, int64_t limit, const std::string& what) {
  std::istringstream words(text);
  Ids numbers;
  for (std::string word; words >> word;) {
    int64_t number = -1;
    const char* end = word.data() + word.size();
    if (std::from_chars(word.data(), end, number).ptr != end || number < 0 || number >= limit)
      throw jit::InputError(what + " is " + word + ": expected a number below " + std::to_string(limit));
    numbers.push_back(number);
  }
  if (numbers.empty()) throw jit::InputError(what + " is missing");
  return numbers;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw jit::InputError("usage: example_decoder cpu|cuda MODEL_FOLDER NEW_TOKENS < PROMPTS");
  const Checkpoint checkpoint(argv[2]);
  const int64_t context = checkpoint.config.at("max_position_embeddings");
  const int64_t new_tokens = read_numbers(argv[3], context, "NEW_TOKENS")[0];
  std::vector<Sequence> sequences;
  int64_t longest = 0;
  for (std::string line; std::getline(std::cin, line);) {
    const Ids ids = read_numbers(line, checkpoint.config.at("vocab_size"), "a prompt's token");
    sequences.push_back({ids, {}, std::ssize(ids), std::ssize(ids) + new_tokens});
    longest = std::max(longest, sequences.back().end);
  }
  if (longest > context) throw jit::InputError("a prompt and its reply exceed max_position_embeddings");

  jit::Options options = jit::Options::from_environment();
  options.target = argv[1];
  jit::Runtime runtime(options);
  Decoder decoder(runtime, checkpoint, std::ssize(sequences), longest);
  while (decoder.step(sequences)) {
  }
  for (const Sequence& s : sequences) {
    for (int64_t i = s.prompt; i < s.end; ++i) std::cout << (i == s.prompt ? "" : " ") << s.tokens[i];
    std::cout << '\n';
  }
  if (!std::cout.flush()) throw jit::Error("cannot write to stdout");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
