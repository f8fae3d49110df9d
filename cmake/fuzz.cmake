# kernjit_fuzz, which tools/fuzz builds with Clang. Other builds only list it, so that lint knows its flags.

kernjit_sources(sources tests/fuzz tools/kernjit/io tools/kernjit/manifest)
add_executable(kernjit_fuzz EXCLUDE_FROM_ALL ${sources})
target_link_libraries(kernjit_fuzz PRIVATE kernjit_core)
target_link_options(kernjit_fuzz PRIVATE -fsanitize=fuzzer)
