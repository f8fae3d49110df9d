#pragma once

#include <span>
#include <string_view>

namespace jit {

// A header that generated source may include, under the path it is included by.
struct SourceFile {
  std::string_view path;
  std::string_view text;  // Followed by a NUL.
};

// Every file of templates/, embedded at build time.
std::span<const SourceFile> template_files();

}  // namespace jit
