#include <unistd.h>

#include <fstream>

#include <fmt/format.h>

#include "runtime/launch/driver.hpp"
#include "runtime/loading/record.hpp"
#include "tools/kernjit/bench/commands.hpp"
#include "tools/kernjit/bench/report.hpp"
#include "tools/kernjit/cli/commands.hpp"

namespace jit::tools {
namespace {

std::vector<Suite> known_suites(std::uint64_t seed) {
  std::vector<Suite> suites;
  for (const auto& family :
       {quantize_suites(), gemm_suites(seed), kv_suites(), attention_suites(seed), mlp_suites(),
        epilogue_suites(), moe_suites(seed), packed_suites(seed), parts_suites()})
    std::ranges::copy(family, std::back_inserter(suites));
  return suites;
}

struct Selection {
  std::vector<Suite> suites;
  bool host = false, shared = false;
};

Selection select(const std::vector<std::string>& asked, std::uint64_t seed) {
  const std::vector<Suite> known = known_suites(seed);
  Words names;
  for (const Suite& suite : known) names.push_back(suite.name);
  names.insert(names.end(), {"host", "shared", "all"});
  Selection selection;
  for (const std::string& typed : asked) {
    const auto index = find_word(typed, names);
    if (!index) throw InputError(fmt::format("--suite {}: {}", typed, suggest(typed, names)));
    selection.host |= names[*index] == "host";
    selection.shared |= names[*index] == "shared";
    std::ranges::copy_if(known, std::back_inserter(selection.suites), [&](const Suite& suite) {
      return suite.name == names[*index] || (suite.in_all && names[*index] == "all");
    });
  }
  return selection;
}

std::string manifest_of(const std::vector<Suite>& suites) {
  std::vector<std::string> specs;
  for (const Suite& suite : suites) {
    for (const Case& which : suite.cases) specs.push_back(which.spec.canonical());
  }
  return manifest_text(specs);
}

}  // namespace

void check_writable(const std::filesystem::path& file) {
  if (file.empty()) return;
  const auto path = std::filesystem::absolute(file);
  if (is_directory(path) || access((exists(path) ? path : path.parent_path()).c_str(), W_OK) != 0) {
    throw InputError(fmt::format("{} cannot be written", file.string()));
  }
}

void write_text(const std::filesystem::path& file, const std::string& text) {
  if (!file.empty() && !(std::ofstream(file) << text << std::flush))
    throw Error("cannot write " + file.string());
}

int BenchCommand::operator()(const Options& options) const {
  Selection selection = select(suites, seed);
  if (Suite listed = listed_gemms(gemms); !listed.cases.empty())
    selection.suites.push_back(std::move(listed));
  if (selection.suites.empty() && !selection.host && !selection.shared)
    throw InputError("give --suite, --shapes, or --M, --N and --K");
  const std::string specs = manifest_of(selection.suites);
  if (manifest) {
    fmt::print("{}", specs);
    return 0;
  }
  for (const auto& file : {json, csv, chart}) check_writable(file);

  Runtime runtime(options);
  runtime.warmup(Manifest::parse(specs));  // On all cores. A failure shows again at its row.
  Gpu gpu;
  const std::string device = cuda::device_name(cuda::current_device());
  const double copy_speed = copy_tb_per_s(gpu);
  fmt::print("{}: the copy kernel moves {:.2f} TB/s\n{}", device, copy_speed, table_header());

  int status = 0;
  std::vector<Row> rows;
  const auto add = [&](const Row& row) {
    fmt::print("{}", table_line(rows.emplace_back(row)));
    std::fflush(stdout);
  };
  for (const Suite& suite : selection.suites) {
    for (const Case& which : suite.cases) {
      try {
        add(measure(runtime, gpu, suite.name, which, copy_speed));
      } catch (const Error& error) {
        fmt::print(stderr, "kernjit: {} {}: {}\n", suite.name, which.shape, error.what());
        status = kFailed;
      }
    }
  }
  if (selection.shared) std::ranges::for_each(measure_shared(runtime, gpu), add);
  if (selection.host) std::ranges::for_each(measure_host(gpu, select({"all"}, seed).suites), add);

  fmt::print("{}", summary(rows));
  write_text(json, json_of(device, copy_speed, rows));
  write_text(csv, csv_of(rows));
  write_text(chart, chart_of(device, rows));
  return status;
}

}  // namespace jit::tools
