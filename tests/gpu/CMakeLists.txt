# The programs that tests/run-gpu runs. They need a GPU, so CTest does not know them.
add_custom_target(gpu_tests)
set(SHARDLIB_GPU_SUITE_FLAGS "" CACHE STRING "More flags for nvcc, for the test suites alone")

# Builds `sources` as one CUDA file.
function(add_gpu_suite name)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" text ${ARGN})
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "${text}")
  add_executable(${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  target_include_directories(${name} PRIVATE ../support/cuda ../support/gpu)
  target_link_libraries(${name} PRIVATE test_main shardlib::nccl)
  target_compile_options(${name} PRIVATE -Xcompiler=-O0 ${SHARDLIB_GPU_SUITE_FLAGS})
  add_dependencies(gpu_tests ${name})
endfunction()

add_gpu_suite(transport_gpu_test support/gpu/backend.cu ${transport_suites} comm/nccl_test.cpp)
add_gpu_suite(model_gpu_test support/gpu/backend.cu ${model_suites} ${table_suites})

# It needs nvcc but no GPU, so CI runs it too.
add_executable(mixed_test ../device/mixed_test.cpp ../device/mixed_nvcc.cu)
target_link_libraries(mixed_test PRIVATE test_main shardlib::nccl)
# Unoptimised, each file leaves the most definitions for the linker to choose from.
target_compile_options(mixed_test PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-O0>)
set_target_properties(mixed_test PROPERTIES OPTIMISATION -O0)
add_dependencies(gpu_tests mixed_test)

add_executable(bandwidth ${PROJECT_SOURCE_DIR}/bench/bandwidth.cu)
target_link_libraries(bandwidth PRIVATE shardlib::nccl shardlib_checks)
# Keeps what ptxas says of each kernel, for checks/machine_code.py.
target_compile_options(bandwidth PRIVATE -Xptxas=-v)
set_target_properties(bandwidth PROPERTIES CUDA_COMPILER_LAUNCHER
  "${CMAKE_CURRENT_SOURCE_DIR}/keep-messages;${CMAKE_CURRENT_BINARY_DIR}/bandwidth.ptxas")
add_dependencies(gpu_tests bandwidth)
