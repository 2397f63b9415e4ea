# The programs that tests/run-gpu runs. They need a GPU, so CTest does not know them.
add_custom_target(gpu_tests)
set(SHARDLIB_GPU_SUITE_FLAGS "" CACHE STRING "More flags for nvcc, for the test suites alone")

add_library(gpu_backend STATIC ../support/gpu/backend.cu)
target_include_directories(gpu_backend PUBLIC ../support/cuda ../support/gpu)
target_compile_options(gpu_backend PUBLIC -Xcompiler=-O0 ${SHARDLIB_GPU_SUITE_FLAGS})
target_link_libraries(gpu_backend PUBLIC programs_gpu test_main)

# add_gpu_suite(NAME FOLDER...): the suites of these folders, as one CUDA file.
function(add_gpu_suite name)
  foreach(folder ${ARGN})
    suites_of(${folder} gpu sources)
    list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n")
    string(APPEND text ${sources})
  endforeach()
  if(text)
    file(CONFIGURE OUTPUT ${name}_gpu_test.cu CONTENT "${text}")
    add_executable(${name}_gpu_test ${CMAKE_CURRENT_BINARY_DIR}/${name}_gpu_test.cu)
    target_link_libraries(${name}_gpu_test PRIVATE gpu_backend)
    add_dependencies(gpu_tests ${name}_gpu_test)
  endif()
endfunction()

# One file is less than half the work, but a file for each folder uses many cores.
if(SHARDLIB_CUDA_IS_ONLY_BUILT)
  add_gpu_suite(comm comm)  # clang-tidy reads this one as CUDA
  list(REMOVE_ITEM folders comm)
  add_gpu_suite(other ${folders})
else()
  foreach(folder IN LISTS folders)
    add_gpu_suite(${folder} ${folder})
  endforeach()
endif()

# It needs nvcc but no GPU, so CI runs it too. It is header-only, under both compilers.
add_executable(mixed_test ../device/mixed_test.cpp ../device/mixed_nvcc.cu)
target_link_libraries(mixed_test PRIVATE doctest_main shardlib::nccl cuda_optimisation)
# Unoptimised, each file leaves the most definitions for the linker to choose from.
target_compile_options(mixed_test PRIVATE $<IF:$<COMPILE_LANGUAGE:CUDA>,-Xcompiler=-O0,-O0>)
add_dependencies(gpu_tests mixed_test)

foreach(name bandwidth step_cuda)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/bench/${name}.cu)
  target_link_libraries(${name} PRIVATE programs_gpu)
  add_dependencies(gpu_tests ${name})
endforeach()
