shardlib_require_headers(doctest)

# Suites that need no ranks, or only the shared-memory transport.
set(host_suites
  core/box_geometry_test.cpp
  core/callback_test.cpp
  core/float16_test.cpp
  core/locale_test.cpp
  core/numbers_test.cpp
  core/shape_test.cpp
  core/text_test.cpp
  device/host_memory_test.cpp
  kernels/simd_test.cpp
  tensor/spec_test.cpp
  fsdp/plan_test.cpp
  comm/messages_test.cpp
  comm/start_up_test.cpp
  embedding/plan_file_test.cpp
  embedding/planner_test.cpp
  train/config_test.cpp
  train/sampler_test.cpp
  checkpoint/files_test.cpp
  checkpoint/manifest_test.cpp)
# Suites that run unchanged on every back end.
set(transport_suites comm/collectives_test.cpp)
set(model_suites
  tensor/sharded_tensor_test.cpp
  tensor/reshard_test.cpp
  fsdp/contract_test.cpp
  fsdp/training_test.cpp
  fsdp/combinations_test.cpp
  fsdp/features_test.cpp
  fsdp/savings_test.cpp
  comm/trace_test.cpp
  optim/muon_test.cpp
  optim/optimizer_test.cpp
  optim/averages_test.cpp
  train/trainer_test.cpp
  checkpoint/weights_test.cpp
  checkpoint/save_test.cpp
  checkpoint/views_test.cpp
  checkpoint/run_test.cpp
  interop/dlpack_test.cpp
  interop/c_test.cpp)

set(table_suites embedding/reference_test.cpp embedding/tables_test.cpp)

# Builds `sources` as one file, so that they share the library's instantiations. The cases in the
# folder APART run as a test of their own, so that a long suite can use two cores.
function(add_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 suite "" "LABEL;OPTIMISATION;APART" "BACKEND;SOURCES")
  add_executable(${name} ${suite_SOURCES})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                        OPTIMISATION "${suite_OPTIMISATION}")
  target_link_libraries(${name} PRIVATE ${suite_BACKEND})
  if(suite_APART)
    set(files */tests/${suite_APART}/*)
    add_test(NAME ${name} COMMAND ${name} --source-file-exclude=${files})
    add_test(NAME ${name}.${suite_APART} COMMAND ${name} --source-file=${files})
    set_tests_properties(${name} ${name}.${suite_APART} PROPERTIES
                         LABELS "${suite_LABEL}" TIMEOUT 900 COST 100)  # the longest start first
  else()
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES LABELS "${suite_LABEL}" TIMEOUT 900)
  endif()
endfunction()

add_library(test_main STATIC support/main.cpp)
target_include_directories(test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC shardlib::shardlib shardlib::doctest shardlib_checks)
# Tests spend far longer in the compiler than running. A suite can name another OPTIMISATION.
set(own $<TARGET_PROPERTY:OPTIMISATION>)
target_compile_options(test_main PUBLIC $<$<COMPILE_LANGUAGE:CXX>:$<IF:$<BOOL:${own}>,${own},-O1>>)

add_library(cpu_backend STATIC support/cpu/backend.cpp)
target_include_directories(cpu_backend PUBLIC support/cpu)
target_link_libraries(cpu_backend PUBLIC test_main)

add_suite(host_test BACKEND test_main SOURCES ${host_suites})
# Compiled once, for shared memory and for MPI.
add_library(cpu_collectives OBJECT ${transport_suites})
target_include_directories(cpu_collectives PUBLIC support/cpu)
target_link_libraries(cpu_collectives PUBLIC test_main)
add_suite(transport_test BACKEND cpu_collectives cpu_backend LABEL transport SOURCES comm/shm_test.cpp)
add_suite(transport_custom_test BACKEND cpu_collectives LABEL transport
          SOURCES comm/custom_test.cpp fsdp/on_cpu_test.cpp support/custom/backend.cpp)
add_subdirectory(compatibility)
# The pinned program comes first, so it sees only what it includes.
add_suite(model_test BACKEND cpu_backend OPTIMISATION -Og
          SOURCES ${pinned_suites} ${model_suites} ${table_suites})
target_compile_definitions(model_test PRIVATE ${pinned_definition})
if(NOT SHARDLIB_SANITIZE)  # these replace functions that sanitizers replace too
  target_sources(model_test PRIVATE fsdp/allocation_test.cpp)
  target_sources(host_test PRIVATE checkpoint/faults_test.cpp support/file_faults.cpp)
  target_link_libraries(host_test PRIVATE ${CMAKE_DL_LIBS})
  set_source_files_properties(support/file_faults.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
if(NOT SHARDLIB_SANITIZE AND NOT CMAKE_CROSSCOMPILING)  # it would count a sanitizer's or an emulator's memory
  target_sources(host_test PRIVATE checkpoint/budget_test.cpp)
endif()
add_suite(fast_math_test BACKEND test_main OPTIMISATION -O3 SOURCES kernels/simd_test.cpp)
target_compile_options(fast_math_test PRIVATE -ffast-math)

add_subdirectory(fuzz)

if(TARGET shardlib::mpi AND NOT SHARDLIB_SANITIZE)
  add_executable(transport_mpi_test comm/mpi_test.cpp support/mpi/backend.cpp)
  set_target_properties(transport_mpi_test PROPERTIES UNITY_BUILD ON)
  target_link_libraries(transport_mpi_test PRIVATE cpu_collectives shardlib::mpi)
  set(mpirun ${CMAKE_CURRENT_SOURCE_DIR}/support/mpi/mpirun)
  add_test(NAME transport_mpi_test COMMAND ${mpirun} -np 5 $<TARGET_FILE:transport_mpi_test>)
  # A timeout leaves the process unfit for more, so it has a run of its own.
  add_test(NAME transport_mpi_test.timeout
           COMMAND ${mpirun} -np 2 $<TARGET_FILE:transport_mpi_test> --no-skip --no-colors
                   "-tc=a stalled*")
  set_tests_properties(transport_mpi_test transport_mpi_test.timeout PROPERTIES LABELS transport TIMEOUT 300)
  set_tests_properties(transport_mpi_test.timeout PROPERTIES PASS_REGULAR_EXPRESSION "Status: SUCCESS")
endif()

if(TARGET shardlib::nccl)
  add_subdirectory(cuda_double)

  # Compiles CUDA sources with the host compiler, and runs them on the double.
  add_library(cuda_double_backend INTERFACE)
  target_include_directories(cuda_double_backend INTERFACE support/double)
  target_link_libraries(cuda_double_backend INTERFACE cuda_double shardlib::shardlib)

  add_library(double_backend STATIC support/double/backend.cpp)
  target_include_directories(double_backend PUBLIC support/cuda)
  target_compile_definitions(double_backend PUBLIC THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
  target_link_libraries(double_backend PUBLIC cuda_double_backend test_main)

  add_suite(transport_double_test BACKEND double_backend LABEL cuda-double
            SOURCES ${transport_suites} comm/nccl_test.cpp comm/nccl_faults_test.cpp)
  add_suite(model_double_test BACKEND double_backend LABEL cuda-double OPTIMISATION -Og APART fsdp
            SOURCES ${model_suites} ${table_suites} fsdp/allocation_test.cpp fsdp/streams_test.cpp)

  # checks/waits.py writes the marked headers, and builds this.
  add_executable(waits_test EXCLUDE_FROM_ALL fsdp/streams_test.cpp support/double/backend.cpp)
  set_target_properties(waits_test PROPERTIES UNITY_BUILD ON)
  target_include_directories(waits_test BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/marked support/cuda)
  target_link_libraries(waits_test PRIVATE cuda_double_backend test_main)

  if(SHARDLIB_BUILD_GPU_TESTS)
    add_subdirectory(gpu)
  endif()
elseif(SHARDLIB_BUILD_GPU_TESTS)
  message(FATAL_ERROR "shardlib: the GPU tests need nvcc and NCCL.")
endif()

find_package(Python3 3.10 COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  message(WARNING "shardlib: the tests that are scripts are left out. They need Python 3.10.")
  return()
endif()
add_test(NAME layers COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/checks/layers.py)
add_test(NAME snippets COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/checks/snippets.py)

# With no case chosen it compiles, which gives the script its command.
add_library(wrong_policies OBJECT EXCLUDE_FROM_ALL checks/wrong_policies.cpp)
target_link_libraries(wrong_policies PRIVATE shardlib::shardlib)
add_test(NAME must_not_compile COMMAND Python3::Interpreter -B
         ${CMAKE_CURRENT_SOURCE_DIR}/checks/must_not_compile.py ${PROJECT_BINARY_DIR})

if(SHARDLIB_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
