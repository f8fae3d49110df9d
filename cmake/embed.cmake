# Run at build time: writes OUTPUT, which holds the text of each of FILES under its path relative to ROOT.
cmake_minimum_required(VERSION 3.22)

foreach(file IN LISTS FILES)
  file(RELATIVE_PATH path ${ROOT} ${file})
  file(READ ${file} text)
  string(APPEND entries "{\"${path}\", R\"kernjit_template(${text})kernjit_template\"sv},\n")
endforeach()

file(WRITE ${OUTPUT} "// Generated from templates/ by cmake/embed.cmake.
#include <span>

#include \"compiler/backend/llvm/backend.hpp\"

namespace jit {

std::span<const SourceFile> template_files() {
using namespace std::string_view_literals;
static const std::initializer_list<SourceFile> kFiles = {
${entries}};
return kFiles;
}

}  // namespace jit
")
