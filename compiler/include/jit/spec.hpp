#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <jit/dtype.hpp>

namespace jit {

enum class Access : std::uint8_t {
  read,
  write,
  update,  // Written, and what it held before matters.
};

// What to allocate for an operand.
struct OperandInfo {
  std::string name;
  DType dtype{};
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  int align = 0;
  Access access{};
  std::size_t bytes = 0;  // From the first element to the end of the last.
};

using DimValues = std::map<std::string, std::int64_t>;

// A checked spec in canonical form: a cheap, immutable handle. Bad input throws an InputError.
class Spec {
 public:
  struct Parsed;

  explicit Spec(std::shared_ptr<const Parsed> parsed) : parsed_(std::move(parsed)) {}
  static Spec parse(std::string_view json);
  static Spec read(const std::filesystem::path& file);

  const std::string& canonical() const;
  // Of the canonical form, less the dimensions' names and bounds.
  const std::string& hash() const;
  // `dims` gives each named dimension and stride its value.
  std::vector<OperandInfo> operands(const DimValues& dims = {}) const;

  const Parsed& parsed() const { return *parsed_; }

 private:
  std::shared_ptr<const Parsed> parsed_;
};

// The specs of a file that holds one spec, or {"kernels": [spec, ...]}. A bad spec does not hide the others.
struct Manifest {
  struct Item {
    Spec spec;
    std::string place;  // The file and the JSON path, for messages.
  };

  static Manifest parse(std::string_view json);
  static Manifest read(const std::filesystem::path& file);

  std::vector<Item> items;
  std::vector<std::string> errors;
};

}  // namespace jit
