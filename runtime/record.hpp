#pragma once

#include <atomic>
#include <filesystem>
#include <string>
#include <vector>

#include <jit/spec.hpp>

namespace jit {

// One spec on each line.
std::string manifest_text(const std::vector<std::string>& specs);

// Adds specs to a manifest that any number of threads and processes share. The file is whole at every moment.
class Recorder {
 public:
  // Throws an InputError if the folder is absent, or if the file is something that a manifest must not
  // replace.
  explicit Recorder(const std::filesystem::path& file);

  // A failure is one warning and ends the recording, not the program.
  void add(const Spec& spec);

 private:
  std::vector<std::string> read() const;
  void merge(const Spec& spec) const;

  std::filesystem::path file_;
  std::atomic<bool> failed_ = false;
};

}  // namespace jit
