# What this project's own programs link. Each takes only the parts of shardlib::compiled that it
# needs, so that a program for CPUs never waits for nvcc.
#
#   shardlib_checks     the warnings and sanitizers, and nothing else
#   programs_cpu        those, and the compiled library
#   programs_with_mpi   the same, with MPI if it was found
#   programs_gpu        the same, on NCCL
#   programs_torch      the readers of PyTorch's files, compiled once, if libzip was found
#   programs_csv        libcsv, for the reader of graphs, if it was found

if(TARGET shardlib::cuda)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  # nvcc's own -O is for the host's code alone, and would override the level that a target asks for.
  string(REGEX REPLACE "(^| )-O" "\\1-Xcompiler=-O" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
endif()

set(shardlib_warnings -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion)
if(SHARDLIB_WARNINGS_AS_ERRORS)
  list(APPEND shardlib_warnings -Werror)
endif()
list(JOIN shardlib_warnings "," shardlib_host_warnings)

add_library(shardlib_checks INTERFACE)
target_compile_options(shardlib_checks INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:${shardlib_warnings};-Wpedantic>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${shardlib_host_warnings}>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${SHARDLIB_WARNINGS_AS_ERRORS}>>:--Werror=all-warnings>")

if(SHARDLIB_SANITIZE)
  target_compile_options(shardlib_checks INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SHARDLIB_SANITIZE};-fno-sanitize-recover=all>")
  target_link_options(shardlib_checks INTERFACE -fsanitize=${SHARDLIB_SANITIZE})
endif()

shardlib_define_compiled(${PROJECT_SOURCE_DIR}/include)
foreach(part cpu mpi device cuda kernels nccl)
  if(TARGET shardlib_${part})
    target_link_libraries(shardlib_${part} PRIVATE shardlib_checks)
  endif()
endforeach()

add_library(programs_cpu INTERFACE)
target_link_libraries(programs_cpu INTERFACE shardlib_cpu shardlib_checks)

add_library(programs_with_mpi INTERFACE)
target_link_libraries(programs_with_mpi INTERFACE programs_cpu)
if(TARGET shardlib_mpi)
  target_link_libraries(programs_with_mpi INTERFACE shardlib_mpi shardlib::mpi)
endif()

if(TARGET shardlib::torch_files)
  shardlib_add_part(programs_torch ${PROJECT_SOURCE_DIR}/include torch_files.cpp)
  target_link_libraries(programs_torch PUBLIC shardlib::libzip programs_cpu)
else()
  add_library(programs_torch INTERFACE)
endif()

find_path(CSV_INCLUDE_DIR csv.h)
find_library(CSV_LIBRARY csv)
if(CSV_INCLUDE_DIR AND CSV_LIBRARY)
  add_library(programs_csv INTERFACE)
  target_include_directories(programs_csv SYSTEM INTERFACE ${CSV_INCLUDE_DIR})
  target_link_libraries(programs_csv INTERFACE ${CSV_LIBRARY})
endif()

option(SHARDLIB_CUDA_IS_ONLY_BUILT "No GPU will run the CUDA programs, so build them quickly" OFF)
add_library(cuda_optimisation INTERFACE)
if(SHARDLIB_CUDA_IS_ONLY_BUILT)
  # The library's kernels and this benchmark stay optimised, since a test reads their machine code.
  target_compile_options(cuda_optimisation INTERFACE
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<NOT:$<STREQUAL:$<TARGET_PROPERTY:NAME>,bandwidth>>>:-Xcompiler=-O0;-Ofc=max>")
endif()

if(TARGET shardlib_nccl)
  add_library(programs_gpu INTERFACE)
  target_link_libraries(programs_gpu INTERFACE shardlib_nccl shardlib_gpu programs_cpu shardlib::nccl
                        cuda_optimisation)
endif()

# The programs below are both examples and parts of the Python package.

# shardlib_add_model(NAME): NAME_model, the config and the tensors of examples/NAME, with no engine.
function(shardlib_add_model name)
  set(examples ${PROJECT_SOURCE_DIR}/examples)
  if(NOT TARGET lm_settings)
    add_library(lm_settings STATIC ${examples}/lm/model/settings.cpp)
    target_include_directories(lm_settings PUBLIC ${examples})
    target_link_libraries(lm_settings PUBLIC programs_cpu)
    target_compile_options(lm_settings PRIVATE -O0)  # it runs once
  endif()
  if(NOT TARGET ${name}_model)
    add_library(${name}_model STATIC
                ${examples}/${name}/model/config.cpp ${examples}/${name}/model/tensors.cpp)
    set_target_properties(${name}_model PROPERTIES UNITY_BUILD ON)
    target_link_libraries(${name}_model PUBLIC lm_settings)
    target_compile_options(${name}_model PRIVATE -O0)
  endif()
endfunction()

function(shardlib_add_tools)
  shardlib_require_headers(cli11)
  set(examples ${PROJECT_SOURCE_DIR}/examples)

  add_executable(shardlib-ckpt ${examples}/ckpt/main.cpp)
  target_include_directories(shardlib-ckpt PRIVATE ${examples})
  target_link_libraries(shardlib-ckpt PRIVATE programs_cpu programs_torch shardlib::cli11)
  target_compile_options(shardlib-ckpt PRIVATE -O0)  # the library does its work

  shardlib_add_model(gpt)
  shardlib_add_model(llama)
  add_executable(shardlib-plan ${examples}/plan/main.cpp ${examples}/plan/request.cpp)
  set_target_properties(shardlib-plan PROPERTIES UNITY_BUILD ON)
  target_link_libraries(shardlib-plan PRIVATE gpt_model llama_model shardlib::cli11)
  target_compile_options(shardlib-plan PRIVATE -O0)
endfunction()

# shardlib_add_c_library(NAME SOURCE PART): the C interface, from a source of examples/c.
function(shardlib_add_c_library name source part)
  add_library(${name} SHARED ${PROJECT_SOURCE_DIR}/examples/c/${source})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${name} PRIVATE ${part} programs_torch)
  target_compile_options(${name} PRIVATE
                         $<$<CONFIG:Release>:$<IF:$<COMPILE_LANGUAGE:CUDA>,-Xcompiler=-O2,-O2>>)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden
                        CUDA_VISIBILITY_PRESET hidden)
endfunction()
