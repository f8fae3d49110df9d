# How every target is compiled and linked, and where it goes.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Designated initializers leave fields out on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
add_compile_options($<$<CONFIG:Release>:-O2>) # -O3 takes longer, and the host code gains nothing.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict) # GCC 12 sees an overlap in "text" + std::string.
endif()

find_program(KERNJIT_CCACHE ccache)
if(KERNJIT_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With a base folder, checkouts share their results.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${KERNJIT_CCACHE})
endif()

# The build tree has the installed layout, and either can be moved: dlopen finds what lies in lib/.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)

if(KERNJIT_SANITIZE)
  add_compile_options(-fsanitize=${KERNJIT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    add_compile_options(-Wno-deprecated-declarations) # It finds one inside GCC 12's std::stable_sort.
    add_compile_options(-fno-sanitize=function) # It reads the bytes before a function, and a kernel has none.
  endif()
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  # A sanitizer calls dlopen in our stead, so our RUNPATH does not count. The program's RPATH does.
  add_link_options(-fsanitize=${KERNJIT_SANITIZE} LINKER:--disable-new-dtags)
endif()

# Hides each symbol of a shared library whose mangled name matches none of the patterns that follow.
function(kernjit_export_only target)
  set(script ${PROJECT_BINARY_DIR}/${target}.exports)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${ARGN}; local: *; };\n")
  target_link_options(${target} PRIVATE LINKER:--version-script=${script})
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${script})
endfunction()
