# The link-time double of the CUDA runtime, NCCL and cuBLAS. It needs their headers and links none
# of their libraries. See README.md.
find_package(Threads REQUIRED)

add_library(cuda_double STATIC
  control.cpp
  cublas/api.cpp
  cublas/gemm.cpp
  engine/memory.cpp
  engine/process.cpp
  engine/scheduler.cpp
  nccl/buffers.cpp
  nccl/communicator.cpp
  nccl/exchange.cpp
  nccl/fabric.cpp
  nccl/lifecycle.cpp
  nccl/operations.cpp
  nccl/queries.cpp
  nccl/reduce.cpp
  nccl/request.cpp
  runtime/allocation.cpp
  runtime/copies.cpp
  runtime/devices.cpp
  runtime/errors.cpp
  runtime/streams.cpp)
target_compile_features(cuda_double PUBLIC cxx_std_20)
target_link_libraries(cuda_double PUBLIC Threads::Threads)

cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH tests_dir)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl_dirs)
target_include_directories(cuda_double PUBLIC ${tests_dir})
target_include_directories(cuda_double SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${cccl_dirs})
if(NCCL_INCLUDE_DIR)
  target_include_directories(cuda_double SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
endif()

if(CUBLAS_INCLUDE_DIR)  # after the toolkit's headers, of which a wheel has copies
  target_compile_options(cuda_double PUBLIC -idirafter${CUBLAS_INCLUDE_DIR})
endif()

# These stand in for a GPU's arithmetic, so they must be quick in a debug build too.
set_source_files_properties(cublas/gemm.cpp nccl/reduce.cpp PROPERTIES COMPILE_OPTIONS -O3)

# Code that links this calls trace/callbacks.cpp before each load and store.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT SHARDLIB_SANITIZE)
  add_library(traced_addresses STATIC trace/callbacks.cpp)
  target_link_libraries(traced_addresses PUBLIC cuda_double)
  target_compile_options(traced_addresses PRIVATE -O1 INTERFACE
    -fsanitize=kernel-address --param=asan-instrumentation-with-call-threshold=0
    --param=asan-stack=0 --param=asan-globals=0)
endif()

add_executable(cuda_double_test
  self_test/harness.cpp  # first, since it asks for doctest's implementation
  self_test/collectives_test.cpp
  self_test/communicators_test.cpp
  self_test/gemm_test.cpp
  self_test/memory_test.cpp
  self_test/streams_test.cpp)
target_link_libraries(cuda_double_test PRIVATE cuda_double shardlib::doctest)

foreach(target cuda_double cuda_double_test)
  # As one file, since most of a file's time goes on the headers.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${target} PRIVATE -O1 -Wall -Wextra -Wpedantic -Wshadow
                         $<$<BOOL:${SHARDLIB_WARNINGS_AS_ERRORS}>:-Werror>)
endforeach()

add_test(NAME cuda_double_test COMMAND cuda_double_test)
set_tests_properties(cuda_double_test PROPERTIES LABELS cuda-double TIMEOUT 120)
