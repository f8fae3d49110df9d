cmake_minimum_required(VERSION 3.22...3.31)
project(kernjit VERSION 0.2.0 LANGUAGES C CXX)

option(KERNJIT_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(KERNJIT_LLVM "Build the cpu target's back end, if LLVM 19 is found" ON)
option(KERNJIT_PYTHON "Build the Python extension, which needs nanobind and apache-tvm-ffi; pip sets this" OFF)
option(KERNJIT_REDIS "Build the Redis cache tier, if hiredis is found" ON)
option(KERNJIT_SHARED_FMT "Link the system's libfmt.so: hosts then need it too" OFF)
set(KERNJIT_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")
set(KERNJIT_TEST_FILES . CACHE STRING "A regular expression for the paths of the test sources to build")

include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/templates.cmake)

# The sources under each folder, at any depth, less those that match EXCEPT.
function(kernjit_sources result)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EXCEPT "")
  list(TRANSFORM arg_UNPARSED_ARGUMENTS APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  if(arg_EXCEPT)
    list(FILTER files EXCLUDE REGEX "^(${arg_EXCEPT})")
  endif()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

kernjit_sources(sources cache)
add_library(kernjit_cache STATIC ${sources})
target_include_directories(kernjit_cache PUBLIC .)
target_link_libraries(kernjit_cache PUBLIC kernjit_fmt kernjit_json kernjit_xxhash kernjit_redis Threads::Threads)

kernjit_sources(sources compiler runtime EXCEPT "compiler/backend/llvm/|runtime/python/")
add_library(kernjit_core STATIC ${sources} ${KERNJIT_EMBEDDED_TEMPLATES})
configure_file(cmake/version.h.in include/jit/version.h @ONLY)
set(public_headers
  ${PROJECT_SOURCE_DIR}/compiler/include ${PROJECT_SOURCE_DIR}/runtime/include ${PROJECT_BINARY_DIR}/include)
target_include_directories(kernjit_core PUBLIC ${public_headers})
target_link_libraries(kernjit_core PUBLIC kernjit_cache kernjit_cuda ${CMAKE_DL_LIBS} PRIVATE kernjit_dlpack)

add_library(kernjit SHARED $<TARGET_OBJECTS:kernjit_core>)
add_library(kernjit::kernjit ALIAS kernjit)
target_compile_features(kernjit PUBLIC cxx_std_20)
target_include_directories(kernjit INTERFACE "$<BUILD_INTERFACE:${public_headers}>")
target_link_libraries(kernjit PRIVATE kernjit_core)
# A minor release may change the layout of a struct.
set_target_properties(kernjit PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# Namespace jit and the C API alone, so that our fmt, JSON and hiredis never meet a program's own versions.
kernjit_export_only(kernjit "*3jit*" "kernjit_*")

kernjit_sources(sources tools/kernjit EXCEPT "tools/kernjit/cli/main.cpp")
add_library(kernjit_tools STATIC ${sources})
# The program and the tests take longer to compile than to run.
target_compile_options(kernjit_tools PUBLIC $<$<CONFIG:Release>:-O1>)
target_link_libraries(kernjit_tools PUBLIC kernjit_core kernjit_cli11 kernjit_cublaslt)

# Everything but the tests.
add_custom_target(kernjit_product DEPENDS kernjit)

add_executable(kernjit_program tools/kernjit/cli/main.cpp)
set_target_properties(kernjit_program PROPERTIES OUTPUT_NAME kernjit)
target_link_libraries(kernjit_program PRIVATE kernjit_tools)
add_dependencies(kernjit_product kernjit_program)

file(GLOB examples CONFIGURE_DEPENDS examples/*.cpp examples/*.c)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE kernjit::kernjit kernjit_dlpack kernjit_json)
  set_property(TARGET example_${name} PROPERTY LINKER_LANGUAGE CXX) # For the sanitizers' C++ runtime.
  add_dependencies(kernjit_product example_${name})
endforeach()

include(cmake/install.cmake)
include(cmake/fuzz.cmake)
if(KERNJIT_LLVM)
  include(cmake/llvm.cmake)
endif()
if(KERNJIT_PYTHON)
  include(cmake/python.cmake)
endif()
if(KERNJIT_TESTS)
  include(cmake/tests.cmake)
endif()
if(KERNJIT_SANITIZE)
  include(cmake/precompiled.cmake)
endif()
