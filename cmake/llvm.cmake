# libkernjit_llvm.so, the cpu target's back end. LLVM's own CMake packages are not used: Debian's demand the
# clang executables and every static archive, and we need two shared libraries.

find_path(KERNJIT_LLVM_ROOT lib/libclang-cpp.so.19.1 PATHS ${LLVM_ROOT} /usr/lib/llvm-19)
find_path(KERNJIT_LLVM_INCLUDE llvm/Config/llvm-config.h PATHS ${KERNJIT_LLVM_ROOT}/include NO_DEFAULT_PATH)
find_path(KERNJIT_CLANG_INCLUDE clang/Basic/Version.h PATHS ${KERNJIT_LLVM_ROOT}/include NO_DEFAULT_PATH)
find_library(KERNJIT_LLVM_LIBRARY LLVM-19 PATHS ${KERNJIT_LLVM_ROOT}/lib NO_DEFAULT_PATH)
if(NOT (KERNJIT_LLVM_INCLUDE AND KERNJIT_CLANG_INCLUDE AND KERNJIT_LLVM_LIBRARY))
  message(STATUS "No LLVM 19 with Clang's libraries (LLVM_ROOT names one): building without the cpu target")
  return()
endif()

kernjit_sources(sources compiler/backend/llvm)
add_library(kernjit_llvm MODULE ${sources})
target_include_directories(kernjit_llvm PRIVATE .)
target_include_directories(kernjit_llvm SYSTEM PRIVATE ${KERNJIT_LLVM_INCLUDE})
target_link_libraries(kernjit_llvm PRIVATE ${KERNJIT_LLVM_ROOT}/lib/libclang-cpp.so.19.1 ${KERNJIT_LLVM_LIBRARY})
# LLVM's inline allocators poison memory under a sanitizer, and its uninstrumented half never unpoisons it.
target_compile_options(kernjit_llvm PRIVATE -fno-sanitize=all)
# Loaded kernels outlive any dlclose.
target_link_options(kernjit_llvm PRIVATE LINKER:-z,nodelete)
set_property(TARGET kernjit_llvm APPEND PROPERTY INSTALL_RPATH ${KERNJIT_LLVM_ROOT}/lib)
kernjit_export_only(kernjit_llvm kernjit_llvm_backend)

add_dependencies(kernjit_product kernjit_llvm)
install(TARGETS kernjit_llvm LIBRARY DESTINATION lib)
