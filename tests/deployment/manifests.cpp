#include "tests/deployment/manifests.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <jit/jit.hpp>

#include "runtime/loading/record.hpp"
#include "tests/support/errors.hpp"

namespace jit::test::deployment {

tools::ModelKernels kernels_of(const std::string& config, const Serving& serving) {
  return tools::model_kernels(tools::Config::parse(config), serving);
}

std::string text_of(const std::string& config, const Serving& serving) {
  return manifest_text(kernels_of(config, serving).specs);
}

std::string notes_of(const std::string& config, const Serving& serving) {
  return fmt::to_string(fmt::join(kernels_of(config, serving).notes, "\n"));
}

std::string weights_of(const std::string& config, const Serving& serving) {
  std::vector<std::string> weights;
  for (const std::string& text : kernels_of(config, serving).specs) {
    const Node spec = Node::parse(text);
    if (!spec["b"]) continue;
    std::vector<i64> shape;
    for (const Node& extent : spec["b"]["shape"].items(2, 3))
      shape.push_back(extent.integer(1, kMaxElements));
    weights.push_back(fmt::format("{}{}", fmt::join(shape, "x"), spec["bias"] ? "+" : ""));
  }
  return fmt::to_string(fmt::join(weights, " "));
}

std::string with(std::string config, const std::string& members) { return config.insert(1, members + ","); }

testing::AssertionResult is_refused(const std::string& config, const Serving& serving,
                                    std::string_view part) {
  return refuses([&] { kernels_of(config, serving); }, part);
}

}  // namespace jit::test::deployment
