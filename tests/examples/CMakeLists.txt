if(TARGET cuda_double_backend)
  add_executable(train_gpt_double train_gpt_double.cpp)
  target_link_libraries(train_gpt_double PRIVATE cuda_double_backend gpt_common
                        $<TARGET_NAME_IF_EXISTS:shardlib::mpi>)
  set_target_properties(train_gpt_double PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()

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

if(TARGET kg_model)
  add_suite(kg_test BACKEND kg_model test_main LABEL examples SOURCES kg_test.cpp)
  add_test(NAME train_kg COMMAND Python3::Interpreter -B -m unittest train_kg_test
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(train_kg PROPERTIES ENVIRONMENT "TRAINER=$<TARGET_FILE:train_kg>"
                       LABELS examples TIMEOUT 600)
endif()
