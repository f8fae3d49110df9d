#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <jit/spec.hpp>

namespace jit {

// One spec on each line.
std::string manifest_text(const std::vector<std::string>& specs);

// Adds specs to a manifest that any number of threads and processes share, in constant time on average. The
// file is whole after each.
class Recorder {
 public:
  // Throws an InputError if the folder is absent, or if the file is something that a manifest must not
  // replace.
  explicit Recorder(const std::filesystem::path& file);

  // A failure is one warning and ends the recording, not the program.
  void add(const Spec& spec);

 private:
  class Recording;
  std::shared_ptr<Recording> recording_;
};

}  // namespace jit
