# Settings for working on shardlib itself. A project that includes it gets none of them.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80)  # with its PTX, which later GPUs compile when they load it
endif()

# An nvcc that refuses this host compiler should not stop the CPU's programs.
if(SHARDLIB_USE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "shardlib: no working nvcc was found, so the CUDA programs are left out")
    set(SHARDLIB_USE_CUDA OFF)
  endif()
endif()

find_program(SHARDLIB_CCACHE ccache)
if(SHARDLIB_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${SHARDLIB_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${SHARDLIB_CCACHE})
endif()
