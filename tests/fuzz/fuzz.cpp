// The libFuzzer targets, one for each kind of file that kernjit reads. tools/fuzz builds and runs them.
// A reader may refuse its input in the documented way; any other exception is a finding.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <set>

#include <fmt/format.h>
#include <xxhash.h>
#include <jit/error.hpp>

#include "cache/bundle.hpp"
#include "cache/maintenance.hpp"
#include "compiler/emit/emit.hpp"
#include "compiler/emit/members.hpp"
#include "compiler/plan/planner.hpp"
#include "runtime/loading/bundles.hpp"
#include "tests/support/scratch.hpp"
#include "tools/kernjit/io/safetensors.hpp"
#include "tools/kernjit/manifest/kernels.hpp"

extern "C" size_t LLVMFuzzerMutate(std::uint8_t* data, size_t size, size_t max_size);

namespace jit::test {
namespace {

void require(bool holds, std::string_view what) {
  if (!holds) throw std::logic_error(std::string(what));
}

// Nothing if the input is refused.
template <class Refusal = InputError>
auto attempt(const auto& read) -> std::optional<decltype(read())> try {
  return read();
} catch (const Refusal&) {
  return {};
}

// Makes the choices that the input does not hold, in the same way at each replay.
std::minstd_rand dice_for(std::string_view input) {
  return std::minstd_rand(XXH32(input.data(), input.size(), 0));
}

const auto& pick(const auto& list, std::minstd_rand& dice) { return list[dice() % std::size(list)]; }

std::string as_file(std::string_view bytes) {
  static const int file = ::memfd_create("input", 0);
  require(::ftruncate(file, 0) == 0 && ::pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "no memory");
  return fmt::format("/proc/self/fd/{}", file);
}

void fuzz_expression(std::string_view input) {
  const Words names = {"y", "gate", "up", "r"};
  const auto expression = attempt([&] { return Expression::parse(input, names); });
  if (!expression) return;
  const Expression again = Expression::parse(expression->text(names), names);
  require(declarations(std::array{Member{"f", again}}, false) ==
              declarations(std::array{Member{"f", *expression}}, false),
          "the text parses to another tree");
}

void fuzz_spec(std::string_view input) {
  const auto spec = attempt([&] { return Spec::parse(input); });
  if (!spec) return;
  const Spec again = Spec::parse(spec->canonical());
  require(again.canonical() == spec->canonical() && again.hash() == spec->hash(), "the canonical form moves");

  auto dice = dice_for(input);
  DimValues values;
  for (const Dim& dim : spec->parsed().dims) values[dim.name] = dice() % 2 == 0 ? dim.min : dim.max;
  attempt([&] { return spec->operands(values); });

  const auto target = static_cast<Target>(dice() % kTargetNames.size());
  const auto variants = variants_of(*spec, target);
  require(!variants.empty(), "no variant");
  const auto ranked = attempt([&] { return ranked_candidates(*spec, target, pick(variants, dice)); });
  require(ranked || spec->canonical().find("_packing") != std::string::npos, "a target is refused");
  if (!ranked) return;
  const std::vector<Candidate>& candidates = *ranked;
  require(!candidates.empty(), "no candidate");
  std::set<std::string> names;
  for (const Candidate& candidate : candidates) {
    require(names.insert(candidate.name).second, "two candidates have one name");
    require(std::isfinite(candidate.cost), "a cost is not finite");
  }
  const Plan plan = pick(candidates, dice).build();
  for (const Launch& launch : plan.launches) {
    require(launch.threads > 0 && launch.threads <= 1024, "a launch has too many threads, or none");
    require(launch.shared_bytes >= 0 && launch.shared_bytes <= 227 << 10,
            "a launch has too much shared memory");
  }
  emit(*spec, plan, target);
}

void fuzz_manifest(std::string_view input) {
  attempt([&] { return Manifest::parse(input); });
  if (const auto tuning = attempt([&] { return Tuning::parse(input, ""); })) {
    require(Tuning::parse(tuning->json(), "").json() == tuning->json(), "a tuning file moves");
  }
}

void fuzz_config(std::string_view input) {
  constexpr int kCounts[] = {1, 1, 1, 2, 8, 8, 3, 1 << 24};
  constexpr const char* kRecipes[] = {"", "", "rowwise", "block", "te_1x128", "static"};
  constexpr const char* kLayouts[] = {"kv_first", "blocks_first", "packed", "hnd"};
  auto dice = dice_for(input);
  const tools::Serving serving{.ranks = pick(kCounts, dice),
                               .expert_parallel = dice() % 2 == 0,
                               .max_tokens = pick(kCounts, dice),
                               .recipe = pick(kRecipes, dice),
                               .kv_layout = pick(kLayouts, dice),
                               .kv_block = pick(kCounts, dice),
                               .fused_moe = dice() % 2 == 0,
                               .fused_layers = dice() % 2 == 0};
  attempt([&] { return tools::model_kernels(tools::Config::parse(input), serving); });
}

// Besides the raw bytes, a header up to the first line's end, with its length put right.
void fuzz_safetensors(std::string_view input) {
  const size_t length = std::min(input.find('\n'), input.size());
  const std::string framed = cache::encode_u32(length) + cache::encode_u32(0) + std::string(input);
  const auto file =
      attempt([&] { return tools::SafetensorsFile(as_file(input.starts_with('{') ? framed : input)); });
  if (!file) return;
  for (const std::string& name : file->names()) attempt([&] { return file->read(name); });
}

// An entry with these bytes after its header, and the checksum that no fuzzer would guess.
std::string sealed(std::string_view body) {
  const std::string bytes = "KJITENTR" + cache::encode_u32(1) + std::string(body);
  XXH128_canonical_t digest;
  XXH128_canonicalFromHash(&digest, XXH3_128bits(bytes.data(), bytes.size()));
  return bytes + std::string(std::begin(digest.digest), std::end(digest.digest));
}

void fuzz_entry(std::string_view input) {
  cache::decode(input);
  if (const auto record = cache::decode(sealed(input))) {
    require(cache::decode(cache::encode(record->key, record->entry), record->key) == record->entry,
            "an entry moves");
  }
}

// Each member that fits gets its checksum put right.
void fuzz_bundle(std::string_view input) {
  std::string bytes(input);
  for (size_t at = 12; at + 4 <= bytes.size();) {
    const size_t length = cache::decode_u32(input.substr(at));
    at += 4;
    if (length < 28 || length > bytes.size() - at) break;
    bytes.replace(at, length, sealed(input.substr(at + 12, length - 28)));
    at += length;
  }
  static const Scratch scratch;
  const auto folder = scratch / "cache";
  const auto import = [&] {
    return attempt<std::invalid_argument>([&] { return import_kernels(folder, as_file(bytes)); });
  };
  if (attempt(import).value_or(std::nullopt)) {
    require(cache::verify(folder).damaged.empty(), "an import stored a damaged entry");
    tuning_for({.cache_dir = folder});
    std::filesystem::remove_all(folder);
  }
  require(!std::filesystem::exists(folder), "a refused import stored something");
}

// Byte mutations seldom turn one extent into another that is both legal and awkward.
void replace_a_number(std::string& text, std::minstd_rand& dice) {
  constexpr const char* kDigits = "0123456789";
  const size_t at = text.find_first_of("[,: ", dice() % (text.size() + 1)) + 1;
  const size_t begin = text.find_first_of(kDigits, at);
  if (begin == text.npos) return;
  const i64 power = i64{1} << dice() % (dice() % 2 == 0 ? 12 : 50);
  const std::string values[] = {std::to_string(power),
                                std::to_string(power - 1),
                                std::to_string(power + 1),
                                std::to_string(power * 3),
                                R"("M")",
                                R"("S")"};
  text.replace(begin, text.find_first_not_of(kDigits, begin) - begin, pick(values, dice));
}

}  // namespace
}  // namespace jit::test

extern "C" size_t LLVMFuzzerCustomMutator(std::uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  std::minstd_rand dice(seed);
  if (size == 0 || data[0] != '{' || dice() % 2 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::string text(data, data + size);
  jit::test::replace_a_number(text, dice);
  return text.copy(reinterpret_cast<char*>(data), max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  using namespace jit::test;
  static const std::map<std::string, void (*)(std::string_view)> kTargets = {
      {"spec", fuzz_spec},
      {"expression", fuzz_expression},
      {"manifest", fuzz_manifest},
      {"config", fuzz_config},
      {"entry", fuzz_entry},
      {"bundle", fuzz_bundle},
      {"safetensors", fuzz_safetensors}};
  static const char* const name = std::getenv("KERNJIT_FUZZ_TARGET");
  static const auto target = kTargets.at(name == nullptr ? "spec" : name);
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}
