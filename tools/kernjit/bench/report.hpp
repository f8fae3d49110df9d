#pragma once

#include <string>
#include <vector>

#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {

std::string table_header();
std::string table_line(const Row& row);
// For each suite, the geometric mean of its ratios and the worst one.
std::string summary(const std::vector<Row>& rows);

std::string csv_of(const std::vector<Row>& rows);
std::string json_of(const std::string& device, double copy_tb_per_s, const std::vector<Row>& rows);
// An SVG with a bar for each ratio, or for a sweep a dot above its token count.
std::string chart_of(const std::string& device, const std::vector<Row>& rows);

}  // namespace jit::tools
