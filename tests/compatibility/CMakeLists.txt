# What docs/compatibility.md promises: the stored data, and the names that the manual shows.

# headers.cpp comes last, so that the others see only what shardlib.hpp gives them.
add_suite(compatibility_test BACKEND test_main SOURCES
  version_1_test.cpp
  options_test.cpp
  calls_test.cpp
  parts_test.cpp
  training_test.cpp
  unpromised_test.cpp
  headers.cpp)
target_compile_definitions(compatibility_test PRIVATE
  CHECKPOINT_V1="${CMAKE_CURRENT_SOURCE_DIR}/checkpoint_v1")

add_library(compatibility_components OBJECT components.cpp)
target_link_libraries(compatibility_components PRIVATE programs_cpu)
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
add_executable(compatibility_c_test c_test.c c_layout.c c_signatures.c)
add_executable(compatibility_c_tables_test c_tables_test.c)
foreach(name compatibility_c_test compatibility_c_tables_test)
  target_link_libraries(${name} PRIVATE shardlib_c shardlib_checks)
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  add_test(NAME ${name} COMMAND ${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}_files)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()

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
