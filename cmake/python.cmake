# The extension module, and the install component "python": all that a wheel holds besides its Python source.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
# The distributions' dlpack.h is older than the C exchange API.
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --dlpack-includedir
  OUTPUT_VARIABLE dlpack_include OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

kernjit_sources(sources runtime/python)
nanobind_add_module(kernjit_python NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(kernjit_python SYSTEM PRIVATE ${dlpack_include})
target_link_libraries(kernjit_python PRIVATE kernjit_core)
set_target_properties(kernjit_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH "$ORIGIN/lib")
# PyTorch has an fmt of its own.
kernjit_export_only(kernjit_python PyInit__native)

add_dependencies(kernjit_python kernjit_program)
install(TARGETS kernjit_python DESTINATION kernjit COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS kernjit_program DESTINATION kernjit/bin COMPONENT python EXCLUDE_FROM_ALL)
if(TARGET kernjit_llvm)
  add_dependencies(kernjit_python kernjit_llvm)
  install(TARGETS kernjit_llvm DESTINATION kernjit/lib COMPONENT python EXCLUDE_FROM_ALL)
endif()
