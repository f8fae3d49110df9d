# The examples as a project of their own, built against an installed kernjit:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build-examples
cmake_minimum_required(VERSION 3.22)
project(kernjit_examples LANGUAGES CXX)

find_package(kernjit REQUIRED)
find_package(nlohmann_json 3 REQUIRED) # The decoder reads a checkpoint with it.

add_executable(example_quantize quantize.cpp)
target_link_libraries(example_quantize PRIVATE kernjit::kernjit)

foreach(name decoder demo serve)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE kernjit::kernjit nlohmann_json::nlohmann_json)
endforeach()
