# Builds a CUDA program, unchanged, with the host compiler and for the test double.
function(add_on_double name source)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/${source})
  set_source_files_properties(${PROJECT_SOURCE_DIR}/${source} PROPERTIES LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE on_double ${ARGN} programs_double)  # its headers first
  target_compile_options(${name} PRIVATE -Og)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

if(TARGET programs_double)
  foreach(name gpt llama)
    add_on_double(train_${name}_double examples/${name}/cuda/main.cu ${name}_model lm_common
                  programs_with_mpi)
  endforeach()
  add_on_double(own_engine_double examples/own_engine.cu)
  add_test(NAME own_engine_double COMMAND own_engine_double 3)
  set_tests_properties(own_engine_double PROPERTIES LABELS cuda-double
                       PASS_REGULAR_EXPRESSION "the last weight is 1\\.0")

  # `tests/run-gpu --double` builds these.
  foreach(name bandwidth step_cuda)
    add_on_double(${name}_double bench/${name}.cu)
    set_target_properties(${name}_double PROPERTIES EXCLUDE_FROM_ALL ON)
  endforeach()
endif()

# read_pytorch_files.py runs it.
add_test_program(reload BACKEND programs_cpu programs_torch SOURCES reload.cpp)

add_test(NAME train_c COMMAND Python3::Interpreter -B -m unittest train_c_test
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(train_c PROPERTIES ENVIRONMENT "TRAINER=$<TARGET_FILE:train_c>" LABELS examples)

if(NOT SHARDLIB_SANITIZE)  # a sanitizer's own memory would pass the limits
  add_test(NAME large_tables COMMAND Python3::Interpreter -B -m unittest large_tables_test
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(large_tables PROPERTIES ENVIRONMENT "PROGRAM=$<TARGET_FILE:large_tables>" LABELS examples)
endif()

add_test(NAME shardlib-plan COMMAND Python3::Interpreter -B -m unittest plan_test plan_axes_test
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(shardlib-plan PROPERTIES ENVIRONMENT "PLAN=$<TARGET_FILE:shardlib-plan>" LABELS examples)

foreach(trainer train_llama train_llama_double)
  if(TARGET ${trainer})
    add_test(NAME shardlib-plan.${trainer} COMMAND Python3::Interpreter -B -m unittest plan_memory_test
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(shardlib-plan.${trainer} PROPERTIES LABELS examples TIMEOUT 600
      ENVIRONMENT "PLAN=$<TARGET_FILE:shardlib-plan>;TRAINER=$<TARGET_FILE:${trainer}>")
  endif()
endforeach()

function(add_trainer_tests program label)
  if(NOT TARGET ${program})
    return()
  endif()
  foreach(suite bad_input launch resume same_bits training)
    add_test(NAME ${program}.${suite} COMMAND Python3::Interpreter -B -m unittest ${suite}_test
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(${program}.${suite} PROPERTIES
      ENVIRONMENT "TRAINER=$<TARGET_FILE:${program}>;CKPT=$<TARGET_FILE:shardlib-ckpt>;HAS_MPI=$<TARGET_EXISTS:shardlib::mpi>"
      LABELS ${label} TIMEOUT 600)
  endforeach()
endfunction()

add_trainer_tests(train_gpt examples)
add_trainer_tests(train_gpt_double cuda-double)

function(add_llama_tests program twin label)
  if(NOT TARGET ${program})
    return()
  endif()
  foreach(suite ${ARGN})
    add_test(NAME ${program}.${suite} COMMAND Python3::Interpreter -B -m unittest llama_${suite}_test
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(${program}.${suite} PROPERTIES
      ENVIRONMENT "TRAINER=$<TARGET_FILE:${program}>;GPT_TRAINER=$<TARGET_FILE:${twin}>;HAS_MPI=$<TARGET_EXISTS:shardlib::mpi>"
      LABELS ${label} TIMEOUT 600)
  endforeach()
endfunction()

add_llama_tests(train_llama train_gpt examples axes grains input launch mesh resume)
add_llama_tests(train_llama_double train_gpt_double cuda-double axes grains launch mesh resume)

if(TARGET train_gpt)
  foreach(suite every_step outputs)
    add_test(NAME train_gpt.${suite} COMMAND Python3::Interpreter -B -m unittest ${suite}_test
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(train_gpt.${suite} PROPERTIES
      ENVIRONMENT "TRAINER=$<TARGET_FILE:train_gpt>;KG_TRAINER=${PROJECT_BINARY_DIR}/examples/train_kg;CKPT=$<TARGET_FILE:shardlib-ckpt>"
      LABELS examples TIMEOUT 600)
  endforeach()
  add_test(NAME soak COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/soak.py --rounds 12)
  set_tests_properties(soak PROPERTIES
    ENVIRONMENT "TRAINER=$<TARGET_FILE:train_gpt>;CKPT=$<TARGET_FILE:shardlib-ckpt>"
    LABELS examples TIMEOUT 600)
endif()

if(TARGET kg_model)
  add_suite(kg_test BACKEND kg_model test_main LABEL examples SOURCES kg_test.cpp)
  add_test(NAME train_kg COMMAND Python3::Interpreter -B -m unittest train_kg_test
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(train_kg PROPERTIES ENVIRONMENT "TRAINER=$<TARGET_FILE:train_kg>"
                       LABELS examples TIMEOUT 600)
endif()
