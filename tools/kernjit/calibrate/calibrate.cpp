#include <bit>
#include <fstream>
#include <regex>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "tools/kernjit/bench/commands.hpp"
#include "tools/kernjit/calibrate/calibration.hpp"
#include "tools/kernjit/cli/commands.hpp"

namespace jit::tools {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Product, recipe, m, n, k, batches, stacked, constant_weights,
                                                plain_scales, weight_gradient, format, wide_tokens, epilogue)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(TimedProduct, product, us, copy_speed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timings, device, products)

namespace {

std::string read_text(const std::filesystem::path& file) {
  std::ifstream stream(file);
  if (!stream || is_directory(file))
    throw InputError(fmt::format("{} cannot be read; run this at the root of a checkout", file.string()));
  return {std::istreambuf_iterator(stream), {}};
}

Timings read_timings(const std::filesystem::path& file) try {
  return nlohmann::json::parse(read_text(file));
} catch (const nlohmann::json::exception& error) {
  throw InputError(fmt::format("{} holds no timings: {}", file.string(), error.what()));
}

// The header is the one list of the costs: its numbers are the struct's members, in order.
std::string with_costs(const std::filesystem::path& file, const GemmCosts& costs) {
  const auto values = std::bit_cast<std::array<double, sizeof costs / sizeof(double)>>(costs);
  const std::regex member(R"((double \w+ = )[-+.0-9e]+;)");
  std::string rest = read_text(file);
  std::string text;
  size_t count = 0;
  for (std::smatch match; std::regex_search(rest, match, member); rest = match.suffix(), ++count) {
    // All are as wide, so that the comments stay in line.
    if (count < values.size())
      text += fmt::format("{}{}{:.3e};", match.prefix().str(), match.str(1), values[count]);
  }
  if (count != values.size())
    throw InputError(fmt::format("{} has {} costs and this program {}: build it again", file.string(), count,
                                 values.size()));
  return text + rest;
}

}  // namespace

int CalibrateCommand::operator()(const Options& options) const {
  check_writable(costs);
  with_costs(costs, {});  // Refuses the wrong file before the long work.
  int status = 0;
  if (!refit) {
    check_writable(timings);
    const Timings known = missing ? read_timings(timings) : Timings();
    Timings fresh = time_products(options, seed, known);
    fresh.products.insert(fresh.products.begin(), known.products.begin(), known.products.end());
    if (missing)
      fresh.device =
          known.device.ends_with(fresh.device) ? known.device : known.device + " and " + fresh.device;
    write_text(timings, nlohmann::json(fresh).dump(0) + '\n');
    for (const std::string& failure : fresh.failures) fmt::print(stderr, "kernjit: {}\n", failure);
    if (!fresh.failures.empty()) status = kFailed;
  }
  const Timings timed = read_timings(timings);
  const Fit fit = fit_costs(timed);
  write_text(costs, with_costs(costs, fit.costs));
  fmt::print(
      "{} products on {}. The costs are off by {:.1f}% (rms).\n"
      "The plan that they choose is {:.1f}% slower than the fastest one timed, and at worst {:.1f}%.\n"
      "Build again to use {}.\n",
      timed.products.size(), timed.device, 100 * fit.error, 100 * fit.mean_loss, 100 * fit.worst_loss,
      costs.string());
  return status;
}

}  // namespace jit::tools
