shardlib_require_headers(doctest)

# Each folder has one program. Its `portable` suites use only support/harness.hpp, so they run
# unchanged on the CPU, on the CUDA double and on a GPU.
set(folders core device kernels comm tensor fsdp parallel embedding optim checkpoint train interop)
set(comm_portable collectives trace)
set(tensor_portable segment_sorter sharded_tensor reshard transfer)
set(fsdp_portable contract training combinations features savings handle frozen hand_over mesh stages)
set(parallel_portable expert_training experts grains redistribute vocabulary pipeline)
set(embedding_portable batch_sizes formats homes open_ids planned reference row_source tables wire)
set(optim_portable lanes muon optimizer averages turns rules clippers mesh)
set(checkpoint_portable block_scaled weights save views own_view mapping mapping_chains mapping_state run export mesh)
set(train_portable trainer parts pipeline)
set(interop_portable dlpack c c_training c_meshes c_activations c_updater c_outside_updates c_checkpoints c_transfers c_tables)

set(core_cpu box_geometry callback float16 locale numbers shape text)
set(device_cpu host_memory)
set(kernels_cpu simd)
set(comm_cpu messages start_up shm)
set(tensor_cpu mesh_layout spec transfer_faults)
set(fsdp_cpu access memory plan)
set(parallel_cpu expert_host pipeline_schedule traffic)
set(embedding_cpu plan_file planner planner_homes)
set(checkpoint_cpu files manifest ownership reading stream)
set(train_cpu config maybe_shard mesh resume tables sampler pipeline_faults)
if(NOT SHARDLIB_SANITIZE)  # these replace functions that sanitizers replace too
  list(APPEND fsdp_cpu allocation)
  list(APPEND parallel_cpu allocation)
  list(APPEND checkpoint_cpu faults table_faults)
endif()

set(comm_gpu nccl)
set(comm_double nccl nccl_faults)
set(fsdp_double access allocation offload overlap streams)
set(checkpoint_double pinned)
set(parallel_double allocation streams)
set(embedding_double cache_streams streams)
set(train_double pauses)

option(SHARDLIB_SHORT_SUITES "Leave out the suites that an emulator takes long over" OFF)
if(SHARDLIB_SHORT_SUITES)
  set(suite_arguments --test-suite-exclude=sweeps)  # they fork thousands of times
  foreach(folder tensor fsdp parallel embedding optim checkpoint train interop)
    unset(${folder}_portable)
  endforeach()
endif()

# Sets SOURCES to the files of a folder's portable suites, and of those for one back end.
function(suites_of folder backend sources)
  set(names ${${folder}_portable} ${${folder}_${backend}})
  list(TRANSFORM names REPLACE ".+" "${folder}/\\0_test.cpp")
  if(allocation IN_LIST ${folder}_${backend})
    list(APPEND names support/counted_new.cpp)
  endif()
  set(${sources} ${names} PARENT_SCOPE)
endfunction()

# Builds SOURCES as one file, so that they share the headers and the instantiations. Tests spend far
# longer in the compiler than running, so they are not optimised unless OPTIMISATION names a level.
function(add_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 program "" "OPTIMISATION" "BACKEND;SOURCES")
  add_executable(${name} ${program_SOURCES})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${name} PRIVATE -O0 ${program_OPTIMISATION})
  target_link_libraries(${name} PRIVATE ${program_BACKEND})
endfunction()

# A test program and its test. `tests/run FOLDER` builds and runs those of a FOLDER.
function(add_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 suite "" "FOLDER;LABEL" "")
  add_test_program(${name} ${suite_UNPARSED_ARGUMENTS})
  add_test(NAME ${name} COMMAND ${name} ${suite_arguments})
  set_tests_properties(${name} PROPERTIES LABELS "${suite_FOLDER};${suite_LABEL}" TIMEOUT 900)
  if(suite_FOLDER)
    add_dependencies(${suite_FOLDER}_tests ${name})
  endif()
endfunction()

foreach(folder IN LISTS folders)
  add_custom_target(${folder}_tests)
endforeach()

# It includes nothing of the library, so it serves both modes.
add_library(doctest_main STATIC support/main.cpp)
target_include_directories(doctest_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(doctest_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_compile_features(doctest_main PUBLIC cxx_std_20)
target_compile_options(doctest_main PRIVATE -O0)
target_link_libraries(doctest_main PUBLIC shardlib::doctest shardlib_checks)

add_library(test_main INTERFACE)
target_link_libraries(test_main INTERFACE doctest_main programs_cpu)

add_library(cpu_backend STATIC support/cpu/backend.cpp)
target_include_directories(cpu_backend PUBLIC support/cpu)
target_compile_options(cpu_backend PRIVATE -O0)
target_link_libraries(cpu_backend PUBLIC test_main)

foreach(folder IN LISTS folders)
  suites_of(${folder} cpu sources)
  list(REMOVE_ITEM sources comm/collectives_test.cpp tensor/transfer_test.cpp)
  if(sources)
    add_suite(${folder}_test FOLDER ${folder} BACKEND cpu_backend SOURCES ${sources})
  endif()
endforeach()
target_compile_options(kernels_test PRIVATE -O1)
add_suite(kernels_fast_math_test FOLDER kernels BACKEND test_main OPTIMISATION -O3
          SOURCES kernels/simd_test.cpp)
target_compile_options(kernels_fast_math_test PRIVATE -ffast-math)

if(NOT SHARDLIB_SANITIZE)
  target_sources(kernels_test PRIVATE kernels/held_rows_test.cpp)
  target_sources(checkpoint_test PRIVATE support/file_faults.cpp support/nfs_model.cpp)
  target_link_libraries(checkpoint_test PRIVATE ${CMAKE_DL_LIBS})
  set_source_files_properties(support/file_faults.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
if(NOT SHARDLIB_SANITIZE AND NOT CMAKE_CROSSCOMPILING)  # it would count their memory
  target_sources(checkpoint_test PRIVATE checkpoint/budget_test.cpp)
endif()

# A program of its own, because checkpoint_test shows what happens without the target.
if(TARGET shardlib::torch_files)
  add_suite(torch_files_test FOLDER checkpoint BACKEND test_main programs_torch
            SOURCES checkpoint/torch_files_test.cpp)
endif()

# These are compiled once, for shared memory, a caller's transport and MPI.
add_library(cpu_collectives OBJECT comm/collectives_test.cpp)
add_library(cpu_transfers OBJECT tensor/transfer_test.cpp)
foreach(suite cpu_collectives cpu_transfers)
  target_include_directories(${suite} PUBLIC support/cpu)
  target_link_libraries(${suite} PUBLIC test_main)
endforeach()
target_compile_options(cpu_collectives PRIVATE -Og)
target_compile_options(cpu_transfers PRIVATE -O0)
target_link_libraries(comm_test PRIVATE cpu_collectives)
target_link_libraries(tensor_test PRIVATE cpu_transfers)
add_suite(comm_custom_test FOLDER comm BACKEND cpu_collectives cpu_transfers
          SOURCES comm/agreement_test.cpp comm/custom_test.cpp fsdp/on_cpu_test.cpp support/custom/backend.cpp)

add_suite(sequences_test FOLDER optim BACKEND test_main OPTIMISATION -Og SOURCES sequences/sequences_test.cpp)

if(TARGET shardlib::mpi AND NOT SHARDLIB_SANITIZE)
  add_test_program(comm_mpi_test BACKEND cpu_collectives cpu_transfers programs_with_mpi
                   SOURCES comm/mpi_test.cpp parallel/experts_test.cpp parallel/grains_test.cpp
                           parallel/pipeline_test.cpp train/pipeline_test.cpp support/mpi/backend.cpp)
  add_dependencies(comm_tests comm_mpi_test)
  set(mpirun ${CMAKE_CURRENT_SOURCE_DIR}/support/mpi/mpirun)
  add_test(NAME comm_mpi_test COMMAND ${mpirun} -np 5 $<TARGET_FILE:comm_mpi_test>)
  # A timeout leaves the process unfit for more, so it has a run of its own.
  add_test(NAME comm_mpi_test.timeout
           COMMAND ${mpirun} -np 2 $<TARGET_FILE:comm_mpi_test> --no-skip --no-colors "-tc=a stalled*")
  set_tests_properties(comm_mpi_test comm_mpi_test.timeout PROPERTIES LABELS comm TIMEOUT 300)
  set_tests_properties(comm_mpi_test.timeout PROPERTIES PASS_REGULAR_EXPRESSION "Status: SUCCESS")
endif()

add_subdirectory(compatibility)
add_subdirectory(fuzz)

# Only pip builds this source. The target gives clang-tidy its command.
if(TARGET shardlib::libzip)
  add_library(late_libzip_for_tidy OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/python/late_libzip.cpp)
  target_compile_definitions(late_libzip_for_tidy PRIVATE SHARDLIB_LIBZIP="libzip.so")
  target_link_libraries(late_libzip_for_tidy PRIVATE programs_cpu shardlib::libzip)
endif()

if(TARGET programs_gpu)
  add_subdirectory(cuda_double)

  # Compiles CUDA sources with the host compiler, and runs them on the double.
  add_library(on_double INTERFACE)
  target_include_directories(on_double BEFORE INTERFACE support/double)
  target_link_libraries(on_double INTERFACE cuda_double)

  # The host's part of the library is the very code that GPUs run. Only its kernels are replaced.
  add_library(double_kernels STATIC support/double/kernels.cpp)
  target_compile_options(double_kernels PRIVATE -Og)
  target_link_libraries(double_kernels PRIVATE on_double shardlib_device programs_cpu)
  add_library(programs_double INTERFACE)
  target_link_libraries(programs_double INTERFACE
                        on_double shardlib_nccl shardlib_cuda double_kernels shardlib_device
                        programs_cpu cuda_double)

  add_library(double_backend STATIC support/double/backend.cpp)
  target_include_directories(double_backend PUBLIC support/cuda)
  target_compile_definitions(double_backend PUBLIC THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
  target_compile_options(double_backend PRIVATE -O0)
  target_link_libraries(double_backend PUBLIC programs_double test_main)

  foreach(folder IN LISTS folders)
    suites_of(${folder} double sources)
    if(sources)
      add_suite(${folder}_double_test FOLDER ${folder} LABEL cuda-double BACKEND double_backend
                SOURCES ${sources})
    endif()
  endforeach()

  # Its own copies of the kernels come first, so the linker leaves those of `double_kernels`.
  if(TARGET traced_addresses)
    add_suite(addresses_test FOLDER device LABEL cuda-double BACKEND double_backend traced_addresses
              OPTIMISATION -Og SOURCES device/addresses_test.cpp support/double/kernels.cpp)
  endif()

  set_tests_properties(fsdp_double_test PROPERTIES COST 100)  # the longest starts first

  # checks/waits.py writes the marked headers, and builds this header-only.
  add_test_program(waits_test BACKEND on_double doctest_main shardlib::shardlib
                   SOURCES fsdp/streams_test.cpp parallel/streams_test.cpp embedding/streams_test.cpp embedding/cache_streams_test.cpp
                           support/double/backend.cpp)
  set_target_properties(waits_test PROPERTIES EXCLUDE_FROM_ALL ON)
  target_include_directories(waits_test BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/marked support/cuda)

  if(SHARDLIB_BUILD_GPU_TESTS)
    add_subdirectory(gpu EXCLUDE_FROM_ALL)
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

add_test(NAME run-gpu COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/gpu/script_test.py)

# With no case chosen it compiles, which gives the script its command.
add_library(wrong_policies OBJECT EXCLUDE_FROM_ALL checks/wrong_policies.cpp)
target_link_libraries(wrong_policies PRIVATE shardlib_cpu)
add_test(NAME must_not_compile COMMAND Python3::Interpreter -B
         ${CMAKE_CURRENT_SOURCE_DIR}/checks/must_not_compile.py ${PROJECT_BINARY_DIR})

if(SHARDLIB_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
