# The library, its headers, the program, the licence, and the packages behind find_package and pkg-config.
# The folder is lib/ on every distribution, because the run path names it.

include(CMakePackageConfigHelpers)

install(TARGETS kernjit EXPORT kernjit LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(TARGETS kernjit_program RUNTIME DESTINATION bin)
install(DIRECTORY compiler/include/jit runtime/include/jit ${PROJECT_BINARY_DIR}/include/jit DESTINATION include)
install(FILES LICENSE DESTINATION share/doc/kernjit)
if(NOT KERNJIT_dlpack_INCLUDE) # The C API includes it, and this system has none.
  get_target_property(dlpack_folder kernjit_dlpack INTERFACE_INCLUDE_DIRECTORIES)
  install(FILES ${dlpack_folder}/dlpack/dlpack.h DESTINATION include/dlpack)
endif()

configure_file(cmake/kernjit.pc.in kernjit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kernjit.pc DESTINATION lib/pkgconfig)

# The library has no public dependencies, so its exported target is the whole package.
install(EXPORT kernjit NAMESPACE kernjit:: FILE kernjitConfig.cmake DESTINATION lib/cmake/kernjit)
write_basic_package_version_file(kernjitConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/kernjitConfigVersion.cmake DESTINATION lib/cmake/kernjit)
