# The library, its headers, the program, and the package behind find_package(kernjit).
# The folder is lib/ on every distribution, because the run path names it.

include(CMakePackageConfigHelpers)

install(TARGETS kernjit EXPORT kernjit LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(TARGETS kernjit_program RUNTIME DESTINATION bin)
install(DIRECTORY compiler/include/jit runtime/include/jit DESTINATION include)

# The library has no public dependencies, so its exported target is the whole package.
install(EXPORT kernjit NAMESPACE kernjit:: FILE kernjitConfig.cmake DESTINATION lib/cmake/kernjit)
write_basic_package_version_file(kernjitConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/kernjitConfigVersion.cmake DESTINATION lib/cmake/kernjit)
