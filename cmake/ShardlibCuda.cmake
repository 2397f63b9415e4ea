# Defines shardlib::cuda if nvcc is found, and shardlib::nccl if NCCL is found too.

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "shardlib: nvcc was not found, so there is no shardlib::cuda")
  return()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(STATUS "shardlib: shardlib::cuda needs CUDA 12.8 or later, but nvcc is "
                 "${CMAKE_CUDA_COMPILER_VERSION}")
  return()
endif()
find_package(CUDAToolkit REQUIRED)

add_library(shardlib_cuda INTERFACE)
add_library(shardlib::cuda ALIAS shardlib_cuda)
target_link_libraries(shardlib_cuda INTERFACE shardlib::shardlib CUDA::cudart_static)
# CMake before 3.25.2 cannot select C++20 for nvcc. A kernel that calls a host function compiles to
# nothing, and by default that is only a warning.
target_compile_options(shardlib_cuda INTERFACE
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--Werror=cross-execution-space-call>")
foreach(folder IN LISTS CUDAToolkit_INCLUDE_DIRS)
  if(EXISTS ${folder}/cccl)  # nvcc adds this for itself, but not for the host compiler
    target_include_directories(shardlib_cuda SYSTEM INTERFACE ${folder}/cccl)
  endif()
endforeach()

# NVIDIA's wheel has only the versioned library.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
          PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
             HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  message(STATUS "shardlib: NCCL was not found, so there is no shardlib::nccl. Set NCCL_ROOT.")
  return()
endif()

add_library(shardlib_nccl INTERFACE)
add_library(shardlib::nccl ALIAS shardlib_nccl)
target_include_directories(shardlib_nccl SYSTEM INTERFACE ${NCCL_INCLUDE_DIR})
target_link_libraries(shardlib_nccl INTERFACE shardlib::cuda ${NCCL_LIBRARY})
