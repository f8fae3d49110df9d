# Third-party libraries. Each is header-only or static, so that our binaries run on hosts that have none.

include(CheckCSourceCompiles)
include(CMakePushCheckState)
include(FetchContent)

find_package(Threads REQUIRED)

# Makes the target kernjit_<name> from the system's headers, or else from `folder` of a release.
function(kernjit_header_library name header repository tag folder)
  find_path(KERNJIT_${name}_INCLUDE ${header})
  set(include ${KERNJIT_${name}_INCLUDE})
  if(NOT include)
    message(STATUS "${header} is not installed: fetching ${repository} ${tag}")
    # A SOURCE_SUBDIR that does not exist keeps the library's own build out of ours.
    FetchContent_Declare(${name}
      URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${name})
    set(include ${${name}_SOURCE_DIR}/${folder})
  endif()
  add_library(kernjit_${name} INTERFACE)
  target_include_directories(kernjit_${name} SYSTEM INTERFACE ${include})
endfunction()

kernjit_header_library(cli11 CLI/CLI.hpp CLIUtils/CLI11 v2.4.2 include)
kernjit_header_library(fmt fmt/format.h fmtlib/fmt 9.1.0 include)
kernjit_header_library(json nlohmann/json.hpp nlohmann/json v3.11.3 include)
kernjit_header_library(xxhash xxhash.h Cyan4973/xxHash v0.8.2 .)
if(KERNJIT_SHARED_FMT)
  target_link_libraries(kernjit_fmt INTERFACE -lfmt)
else()
  target_compile_definitions(kernjit_fmt INTERFACE FMT_HEADER_ONLY)
endif()
target_compile_definitions(kernjit_xxhash INTERFACE XXH_INLINE_ALL)

# hiredis is optional. Not every distribution's archive of it can go into a shared library.
add_library(kernjit_redis INTERFACE)
find_path(KERNJIT_HIREDIS_INCLUDE hiredis/hiredis.h)
find_library(KERNJIT_HIREDIS_ARCHIVE libhiredis.a)
if(KERNJIT_HIREDIS_INCLUDE AND KERNJIT_HIREDIS_ARCHIVE)
  cmake_push_check_state(RESET)
  set(CMAKE_REQUIRED_FLAGS "-fPIC -shared")
  set(CMAKE_REQUIRED_LIBRARIES -Wl,--whole-archive ${KERNJIT_HIREDIS_ARCHIVE} -Wl,--no-whole-archive)
  check_c_source_compiles("int main(void) { return 0; }" KERNJIT_HIREDIS_IS_PIC)
  cmake_pop_check_state()
endif()
if(KERNJIT_REDIS AND KERNJIT_HIREDIS_IS_PIC)
  target_include_directories(kernjit_redis SYSTEM INTERFACE ${KERNJIT_HIREDIS_INCLUDE})
  target_link_libraries(kernjit_redis INTERFACE ${KERNJIT_HIREDIS_ARCHIVE})
  target_compile_definitions(kernjit_redis INTERFACE KERNJIT_HAS_REDIS)
elseif(KERNJIT_REDIS)
  message(STATUS "No position-independent libhiredis.a: building without the Redis cache tier")
endif()
