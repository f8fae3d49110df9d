# All of tests/ as one GoogleTest program.

find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

find_package(rapidcheck CONFIG QUIET)
kernjit_sources(sources tests EXCEPT "tests/fuzz/")
list(FILTER sources INCLUDE REGEX "${KERNJIT_TEST_FILES}")
if(NOT rapidcheck_FOUND)
  message(STATUS "No RapidCheck: building the tests without tests/random")
  list(FILTER sources EXCLUDE REGEX "^tests/random/")
endif()
add_executable(kernjit_tests ${sources})
target_link_libraries(kernjit_tests PRIVATE kernjit_tools kernjit_dlpack GTest::gmock_main
  $<TARGET_NAME_IF_EXISTS:rapidcheck>)
set_property(SOURCE tests/deployment/format1_test.cpp PROPERTY
  COMPILE_DEFINITIONS KERNJIT_FORMAT1_FOLDER="${PROJECT_SOURCE_DIR}/tests/deployment/format1")
# Tests run the program and open the LLVM module.
add_dependencies(kernjit_tests kernjit_product)
set_property(SOURCE tests/docs/manual_test.cpp tests/tools/calibrate_test.cpp tests/tools/scripts_test.cpp
  PROPERTY COMPILE_DEFINITIONS KERNJIT_SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")

enable_testing()
include(GoogleTest)
gtest_discover_tests(kernjit_tests DISCOVERY_MODE PRE_TEST)
