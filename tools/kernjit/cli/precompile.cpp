#include <charconv>

#include <fmt/format.h>

#include "tools/kernjit/cli/commands.hpp"
#include "tools/kernjit/cli/shared.hpp"

namespace jit::tools {
namespace {

bool read_number(std::string_view text, size_t& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

void read_shard(std::string_view text, BatchOptions& batch) {
  const size_t slash = text.find('/');
  if (slash == text.npos || !read_number(text.substr(0, slash), batch.shard) ||
      !read_number(text.substr(slash + 1), batch.shards) || batch.shard >= batch.shards) {
    throw InputError(fmt::format("--shard is \"{}\": expected I/N, with I from 0 to N - 1", text));
  }
}

}  // namespace

int PrecompileCommand::operator()(Options options) const {
  BatchOptions batch{.jobs = jobs};
  read_shard(shard, batch);
  Manifest manifest = read_manifests(files);
  std::vector<Runtime> runtimes;
  for (const std::string& target : targets.empty() ? std::vector{choose_target("", "sm_90a")} : targets) {
    options.target = target;
    runtimes.emplace_back(options);
  }

  const bool bad_input = !manifest.errors.empty();
  BatchReport total;
  for (Runtime& runtime : runtimes) {
    batch.progress = progress_line(std::string(runtime.target()));
    const BatchReport report = runtime.precompile(manifest, batch);
    manifest.errors.clear();  // They are reported once, not for each target.
    total.errors.insert(total.errors.end(), report.errors.begin(), report.errors.end());
    total.kernels += report.kernels;
    total.compiled += report.compiled;
    total.cached += report.cached;
    total.failed += report.failed;
  }
  return conclude(total, bad_input, json);
}

}  // namespace jit::tools
