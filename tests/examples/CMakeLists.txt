if(TARGET cuda_double_backend)
  add_executable(train_gpt_double train_gpt_double.cpp)
  target_link_libraries(train_gpt_double PRIVATE cuda_double_backend gpt_common
                        $<TARGET_NAME_IF_EXISTS:shardlib::mpi>)
  set_target_properties(train_gpt_double PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()

# examples/ is added after this folder, so only a generator expression can ask for its targets.
function(add_trainer_tests program label)
  set(exists $<TARGET_EXISTS:${program}>)
  foreach(suite bad_input launch resume same_bits training)
    add_test(NAME ${program}.${suite} COMMAND Python3::Interpreter -B -m unittest ${suite}_test
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(${program}.${suite} PROPERTIES
      ENVIRONMENT "TRAINER=$<${exists}:$<TARGET_FILE:${program}>>;CKPT=$<TARGET_FILE:shardlib-ckpt>;HAS_MPI=$<TARGET_EXISTS:shardlib::mpi>"
      DISABLED $<NOT:${exists}> LABELS ${label} TIMEOUT 600)
  endforeach()
endfunction()

add_trainer_tests(train_gpt examples)
if(TARGET train_gpt_double)
  add_trainer_tests(train_gpt_double cuda-double)
endif()
