shardlib_require_headers(cli11)

# oneDNN's own CMake package insists on OpenCL's headers, which the CPU engines do not need.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp)
find_library(DNNL_LIBRARY dnnl)
find_package(OpenMP COMPONENTS CXX)
if(DNNL_INCLUDE_DIR AND DNNL_LIBRARY AND OpenMP_CXX_FOUND)
  add_library(examples_onednn INTERFACE)
  target_include_directories(examples_onednn SYSTEM INTERFACE ${DNNL_INCLUDE_DIR})
  target_link_libraries(examples_onednn INTERFACE ${DNNL_LIBRARY} OpenMP::OpenMP_CXX)
  # They let loops with selections vectorise, and change no result.
  target_compile_options(examples_onednn INTERFACE -fno-math-errno -fno-trapping-math)
  add_subdirectory(kg)
else()
  message(WARNING "shardlib: train_gpt, train_llama and train_kg are left out. They need oneDNN "
                  "(libdnnl-dev) and OpenMP.")
endif()
add_subdirectory(lm)
add_trainer(gpt)
add_trainer(llama)

shardlib_add_tools()

# add_short_example(NAME OUTPUT): a program of one file, and a test that it prints this pattern.
function(add_short_example name output)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE programs_cpu)
  target_compile_options(${name} PRIVATE -O0)  # they compile for far longer than they run
  if(SHARDLIB_BUILD_TESTS)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION ${output} LABELS examples)
  endif()
endfunction()

add_short_example(minimal "step 200  loss 0\\.0000")
add_short_example(sharded_tensors "row 4 holds 3, and row 9 holds 9")
add_short_example(hand_over "serving 1\nserving 2\nserving 3\n")
add_short_example(custom_policies "the trace is 7\n")
add_short_example(own_memory "4 ranks: norm 30.0, weight 0.90\n3 ranks: norm 30.0, weight 0.80")
add_short_example(own_optimizer "the weights went to 1\\.0\n")
add_short_example(open_ids "59 hits, 121 admissions, 21 evictions, and an unknown id gives 0")
add_short_example(embeddings "error 0\\.00, and an own weight of 0\\.75")
add_short_example(flat_handle "the mean rank is 1\\.5")
add_short_example(lora "the last loss is 0\\.000, and the adapter's file has 2 tensors")
add_short_example(mapping "the server has the last row of v, and 0 after it")
add_short_example(own_view "norm has 10. positions has 120")
add_short_example(quantize "the code 126 stands for 0\\.875")
add_short_example(own_source "weights add up to 50\\.0\n")
add_short_example(tensor_parallel "fell from 6\\... to 0\\.0., as on one rank")
add_short_example(pipeline "3 of 27.* to 0\\.0., as on one rank\n.*24 of 48.* as on one rank")
add_short_example(grains "to [01]\\.., with the same bits on each mesh")
add_short_example(experts "fell from 0\\.9. to 0\\.0., as on one rank")
add_short_example(manual "all three examples learnt")

# tests/examples/large_tables_test.py runs it, under limits on its memory.
add_executable(large_tables large_tables.cpp)
target_link_libraries(large_tables PRIVATE programs_cpu)
target_compile_options(large_tables PRIVATE -O0)

add_executable(llm_c_layout llm_c_layout.cpp)
target_link_libraries(llm_c_layout PRIVATE programs_cpu)
target_compile_options(llm_c_layout PRIVATE -O0)  # the library does its work

# It needs a checkpoint from PyTorch, so tests/examples/resume_from_pytorch.py runs it.
add_executable(from_pytorch from_pytorch.cpp)
target_link_libraries(from_pytorch PRIVATE programs_cpu programs_torch)
target_compile_options(from_pytorch PRIVATE -O0)

if(TARGET shardlib::nccl)
  add_executable(own_engine own_engine.cu)
  target_link_libraries(own_engine PRIVATE programs_gpu)
  target_compile_options(own_engine PRIVATE -Xcompiler=-O0)
endif()

# The C interface, for the C programs and for the Python package when it runs from this tree.
shardlib_add_c_library(shardlib_c shardlib.cpp programs_with_mpi)
if(TARGET programs_gpu)
  shardlib_add_c_library(shardlib_c_cuda shardlib.cu programs_gpu)
  set_target_properties(shardlib_c_cuda PROPERTIES EXCLUDE_FROM_ALL ON)  # tests/run-gpu builds it
endif()

enable_language(C)
foreach(name train load_gpt2 llm_c_layout recommend mesh)
  add_executable(${name}_c c/${name}.c)
  target_link_libraries(${name}_c PRIVATE shardlib_c shardlib_checks)
  set_target_properties(${name}_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
endforeach()
