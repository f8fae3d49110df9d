# The examples as a project of their own, built against an installed kernjit:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build-examples
cmake_minimum_required(VERSION 3.22)
project(kernjit_examples LANGUAGES CXX)

find_package(kernjit 0.1 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE kernjit::kernjit)
endforeach()
