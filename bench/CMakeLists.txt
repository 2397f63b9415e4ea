find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  message(FATAL_ERROR "shardlib: the benchmarks need Google Benchmark (libbenchmark-dev).")
endif()

shardlib_require_headers(cli11)
add_library(sweep_options STATIC sweep_options.cpp)
target_link_libraries(sweep_options PRIVATE programs_cpu shardlib::cli11)
target_compile_options(sweep_options PRIVATE -O0)  # it runs once

function(add_benchmark name)
  add_executable(${name}_bench ${name}.cpp)
  target_link_libraries(${name}_bench PRIVATE programs_cpu benchmark::benchmark ${ARGN})
endfunction()

add_benchmark(step programs_with_mpi)
add_benchmark(optimizer)
add_benchmark(collectives sweep_options programs_with_mpi)
add_benchmark(checkpoint)
add_benchmark(transfer)
add_benchmark(embedding)
add_benchmark(experts)
add_benchmark(llama_405b)
target_compile_options(llama_405b_bench PRIVATE $<$<CONFIG:Release>:-O1>)
if(TARGET gpt_cpu)
  add_benchmark(gpt gpt_cpu)
  add_benchmark(llama llama_cpu)
endif()

if(TARGET shardlib::mpi)
  add_benchmark(mpi sweep_options shardlib::mpi)
endif()

if(TARGET shardlib::nccl)
  add_executable(collectives_cuda_bench collectives_cuda.cu)
  target_link_libraries(collectives_cuda_bench PRIVATE sweep_options programs_gpu programs_with_mpi)
endif()

if(SHARDLIB_BUILD_TESTS)
  add_test(NAME collectives_bench COMMAND collectives_bench --ranks 3 --sizes 1,5K,1M --iterations 1
                                          --dtypes float32,bfloat16,float16)
endif()
