#include "tools/kernjit/bench/report.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

// Suites and shapes are named by this program from numbers and known words, so CSV and SVG need no escaping.
namespace jit::tools {
namespace {

double tflop_per_s(const Row& row) { return row.flops / row.ours.us / 1e6; }
double gb_per_s(const Row& row) { return row.bytes / row.ours.us / 1e3; }

std::string unless_zero(double value, int decimals) {
  return value == 0 ? "-" : fmt::format("{:.{}f}", value, decimals);
}

// The rows that race a rival on the GPU, suite by suite and group by group.
std::vector<std::vector<Row>> contests(const std::vector<Row>& rows) {
  std::vector<std::vector<Row>> suites;
  for (const Row& row : rows) {
    if (row.rival.us == 0 || row.serial_us == 0) continue;
    if (suites.empty() || suites.back()[0].suite != row.suite || suites.back()[0].group != row.group)
      suites.emplace_back();
    suites.back().push_back(row);
  }
  return suites;
}

std::string verdict(const std::string& title, const std::vector<Row>& suite) {
  double logs = 0;
  double serial_logs = 0;
  for (const Row& row : suite) {
    logs += std::log(row.ratio());
    serial_logs += std::log(row.rival.us / row.serial_us);
  }
  const auto mean = [&](double sum) { return std::exp(sum / static_cast<double>(suite.size())); };
  const Row worst = std::ranges::min(suite, {}, &Row::ratio);
  return fmt::format("{}: {:.3f} ({:.3f} without overlap), worst {:.3f} at {}", title, mean(logs),
                     mean(serial_logs), worst.ratio(), worst.shape);
}

// A sweep has one for each band of token counts.
std::vector<std::string> verdicts(const std::vector<Row>& suite) {
  if (!suite[0].group.empty()) return {verdict(suite[0].suite + ", " + suite[0].group, suite)};
  if (suite[0].tokens == 0) return {verdict(suite[0].suite, suite)};
  std::vector<std::string> lines;
  for (const auto& [first, last] : {std::pair<i64, i64>{1, 128}, {129, 1024}, {1025, 16384}}) {
    std::vector<Row> band;
    std::ranges::copy_if(suite, std::back_inserter(band),
                         [&](const Row& row) { return row.tokens >= first && row.tokens <= last; });
    if (!band.empty())
      lines.push_back(verdict(fmt::format("{}, M {} to {}", suite[0].suite, first, last), band));
  }
  return lines;
}

constexpr int kLine = 15;

std::string_view colour(const Row& row) { return row.ratio() >= 1 ? "#2a7ab0" : "#d9822b"; }

// These two draw below `y`, and move it past what they drew.
std::string bars(const std::vector<Row>& suite, int& y) {
  constexpr int kLeft = 260;
  constexpr double kUnit = 160;  // The width of a ratio of 1.
  constexpr double kLongest = 3;
  const int top = y + 4;
  std::string body;
  for (const Row& row : suite) {
    y += kLine;
    const double width = kUnit * std::min(row.ratio(), kLongest);
    body += fmt::format(R"(<text x="{}" y="{}" text-anchor="end">{}</text>)", kLeft - 6, y, row.shape);
    body += fmt::format(R"(<rect x="{}" y="{}" width="{:.0f}" height="11" fill="{}"/>)", kLeft, y - 10, width,
                        colour(row));
    body += fmt::format("<text x=\"{:.0f}\" y=\"{}\">{:.2f}</text>\n", kLeft + std::max(width, kUnit) + 6, y,
                        row.ratio());
  }
  return body + fmt::format("<path d=\"M{} {}V{}\" stroke=\"black\"/>\n", kLeft + kUnit, top, y + 3);
}

std::string dots_by_tokens(const std::vector<Row>& suite, int& y) {
  constexpr double kLowest = 0.6;
  constexpr double kHighest = 1.8;
  constexpr int kHeight = 240;
  const int bottom = y + kLine + kHeight;
  const auto across = [](i64 tokens) { return 50 + 50 * std::log2(tokens); };
  const auto up = [&](double ratio) {
    return bottom - kHeight * (std::clamp(ratio, kLowest, kHighest) - kLowest) / (kHighest - kLowest);
  };
  std::string body;
  for (int fifths = 3; fifths <= 9; ++fifths) {
    body += fmt::format(
        "<path d=\"M45 {0:.0f}H755\" stroke=\"{1}\"/><text x=\"20\" y=\"{0:.0f}\" dy=\"4\">{2:.1f}</text>\n",
        up(fifths / 5.0), fifths == 5 ? "black" : "#ddd", fifths / 5.0);
  }
  y = bottom + kLine;
  for (i64 tokens = 1; tokens <= 16384; tokens *= 4)
    body += fmt::format("<text x=\"{:.0f}\" y=\"{}\" text-anchor=\"middle\">M = {}</text>\n", across(tokens),
                        y, tokens);
  for (const Row& row : suite) {
    body += fmt::format(
        "<circle cx=\"{:.0f}\" cy=\"{:.0f}\" r=\"3\" fill=\"{}\"><title>{}: {:.2f}</title></circle>\n",
        across(row.tokens), up(row.ratio()), colour(row), row.shape, row.ratio());
  }
  return body;
}

}  // namespace

std::string table_header() {
  return fmt::format("{:<19}{:<36}{:>10}{:>7}{:>9}{:>8}{:>6}{:>9}{:>9}{:>7}\n", "suite", "shape", "us",
                     "spread", "serial", "TFLOP/s", "GB/s", "error", "rival us", "ratio");
}

std::string table_line(const Row& row) {
  return fmt::format("{:<19}{:<36}{:>10.2f}{:>6.0f}%{:>9}{:>8}{:>6}{:>9.1e}{:>9}{:>7}\n", row.suite,
                     row.shape, row.ours.us, 100 * row.ours.spread, unless_zero(row.serial_us, 2),
                     unless_zero(tflop_per_s(row), 0), unless_zero(gb_per_s(row), 0), row.error,
                     unless_zero(row.rival.us, 2), unless_zero(row.ratio(), 3));
}

std::string summary(const std::vector<Row>& rows) {
  std::string text;
  for (const auto& suite : contests(rows)) text += fmt::format("{}\n", fmt::join(verdicts(suite), "\n"));
  return text;
}

std::string csv_of(const std::vector<Row>& rows) {
  std::string text = "suite,shape,us,spread,serial_us,tflop_per_s,gb_per_s,error,rival_us,rival_spread\n";
  for (const Row& row : rows) {
    text += fmt::format("{},{},{:.3f},{:.3f},{:.3f},{:.1f},{:.0f},{:.2e},{:.3f},{:.3f}\n", row.suite,
                        row.shape, row.ours.us, row.ours.spread, row.serial_us, tflop_per_s(row),
                        gb_per_s(row), row.error, row.rival.us, row.rival.spread);
  }
  return text;
}

std::string json_of(const std::string& device, double copy_tb_per_s, const std::vector<Row>& rows) {
  using Json = nlohmann::ordered_json;
  const auto or_null = [](double us) { return us == 0 ? Json() : Json(us); };
  Json report = {{"device", device}, {"copy_tb_per_s", copy_tb_per_s}, {"rows", Json::array()}};
  for (const Row& row : rows) {
    report["rows"].push_back({{"suite", row.suite},
                              {"shape", row.shape},
                              {"us", row.ours.us},
                              {"spread", row.ours.spread},
                              {"serial_us", or_null(row.serial_us)},
                              {"tflop_per_s", tflop_per_s(row)},
                              {"gb_per_s", gb_per_s(row)},
                              {"error", row.error},
                              {"rival_us", or_null(row.rival.us)},
                              {"rival_spread", row.rival.spread},
                              {"burst_ratio", row.burst_ratio}});
  }
  return report.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string chart_of(const std::string& device, const std::vector<Row>& rows) {
  int y = 20;
  std::string body =
      fmt::format(R"(<text x="10" y="{}">The rival's time over kernjit's, on {}. The line marks 1.</text>)"
                  "\n",
                  y, device);
  for (const auto& suite : contests(rows)) {
    y += kLine;
    for (const std::string& line : verdicts(suite))
      body += fmt::format("<text x=\"10\" y=\"{}\" font-weight=\"bold\">{}</text>\n", y += kLine, line);
    body += suite[0].tokens == 0 ? bars(suite, y) : dots_by_tokens(suite, y);
  }
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{}" font-family="sans-serif" font-size="11">)"
      "\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
      y + kLine, body);
}

}  // namespace jit::tools
