# What version 0.1 promised: see docs/compatibility.md. Add to it, and never edit what is here.

# These are built into model_test, to share its instantiations.
set(pinned
  core_test.cpp
  comm_test.cpp
  tensor_test.cpp
  fsdp_test.cpp
  optim_test.cpp
  checkpoint_test.cpp
  embedding_test.cpp
  train_test.cpp
  c_implementation_test.cpp
  version_1_test.cpp)
set(pinned_definition CHECKPOINT_V1="${CMAKE_CURRENT_SOURCE_DIR}/checkpoint_v1")
add_library(pinned OBJECT EXCLUDE_FROM_ALL ${pinned})  # it gives clang-tidy its command
set_target_properties(pinned PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(pinned PRIVATE ${pinned_definition})
target_link_libraries(pinned PRIVATE test_main)
set(pinned_definition ${pinned_definition} PARENT_SCOPE)
list(TRANSFORM pinned PREPEND compatibility/)
set(pinned_suites ${pinned} PARENT_SCOPE)

add_library(compatibility_components OBJECT components.cpp)
target_link_libraries(compatibility_components PRIVATE shardlib::shardlib shardlib_checks)
target_compile_options(compatibility_components PRIVATE -O0)
foreach(component cuda nccl mpi)
  string(TOUPPER WITH_${component} macro)
  target_compile_definitions(compatibility_components PRIVATE
    ${macro}=$<TARGET_EXISTS:shardlib::${component}>)
  target_link_libraries(compatibility_components PRIVATE
    $<TARGET_NAME_IF_EXISTS:shardlib::${component}>)
endforeach()

if(NOT SHARDLIB_BUILD_EXAMPLES)
  return()
endif()

enable_language(C)
add_executable(compatibility_c_test c_test.c c_layout.c)
target_link_libraries(compatibility_c_test PRIVATE shardlib_c shardlib_checks)
set_target_properties(compatibility_c_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_test(NAME compatibility_c_test COMMAND compatibility_c_test ${CMAKE_CURRENT_BINARY_DIR}/c_files)
set_tests_properties(compatibility_c_test PROPERTIES TIMEOUT 300)

find_package(Python3 3.10 COMPONENTS Interpreter)
if(Python3_FOUND)
  set(programs shardlib-ckpt shardlib-plan)
  foreach(trainer train_gpt train_kg)
    if(TARGET ${trainer})
      list(APPEND programs ${trainer})
    endif()
  endforeach()
  if(SHARDLIB_BUILD_BENCHMARKS)
    list(APPEND programs collectives_bench)
  endif()
  list(TRANSFORM programs REPLACE ".+" "$<TARGET_FILE:\\0>")
  add_test(NAME compatibility_flags COMMAND Python3::Interpreter -B
           ${CMAKE_CURRENT_SOURCE_DIR}/flags_test.py ${programs})
endif()
