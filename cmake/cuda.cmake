# CUDA's headers, as the targets kernjit_cuda and kernjit_cublaslt. Its libraries are never linked: the code
# opens them by soname on first need.

include(CheckIncludeFileCXX)

# Takes the headers and NVRTC from NVIDIA's Python packages, and puts NVRTC beside our library.
function(kernjit_fetch_cuda include_result)
  set(packages nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96)
  string(MAKE_C_IDENTIFIER "${packages}" folder)
  set(folder ${PROJECT_BINARY_DIR}/_deps/${folder})
  set(root ${folder}/nvidia/cu13)
  if(NOT EXISTS ${root})
    message(STATUS "No CUDA toolkit: fetching NVRTC and CUDA's headers with pip")
    find_package(Python3 REQUIRED COMPONENTS Interpreter)
    execute_process(
      COMMAND ${Python3_EXECUTABLE} -m pip install --no-deps --only-binary=:all: --target ${folder} ${packages}
      COMMAND_ERROR_IS_FATAL ANY)
  endif()
  set(libraries ${root}/lib/libnvrtc.so.13 ${root}/lib/libnvrtc-builtins.so.13.0)
  file(COPY ${libraries} DESTINATION ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
  install(FILES ${libraries} DESTINATION lib)
  set(${include_result} ${root}/include PARENT_SCOPE)
endfunction()

find_path(KERNJIT_CUDA_INCLUDE nvrtc.h
  PATHS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME /usr/local/cuda
  PATH_SUFFIXES include NO_DEFAULT_PATH)
if(KERNJIT_CUDA_INCLUDE)
  set(cuda_include ${KERNJIT_CUDA_INCLUDE})
  # The loader need not have been told of this toolkit.
  cmake_path(GET cuda_include PARENT_PATH toolkit)
  list(APPEND CMAKE_INSTALL_RPATH ${toolkit}/lib64)
elseif(SKBUILD)
  # A wheel's build environment has no pip, but it has these packages.
  find_path(cuda_include nvrtc.h PATHS ${CMAKE_PREFIX_PATH} PATH_SUFFIXES nvidia/cu13/include
    NO_DEFAULT_PATH NO_CACHE REQUIRED)
else()
  kernjit_fetch_cuda(cuda_include)
endif()
add_library(kernjit_cuda INTERFACE)
target_include_directories(kernjit_cuda SYSTEM INTERFACE ${cuda_include})

# Only the benchmark uses cuBLASLt, as its rival.
add_library(kernjit_cublaslt INTERFACE)
check_include_file_cxx(cublasLt.h KERNJIT_HAS_CUBLASLT "-I\"${cuda_include}\"")
if(KERNJIT_HAS_CUBLASLT)
  target_compile_definitions(kernjit_cublaslt INTERFACE KERNJIT_HAS_CUBLASLT)
endif()
