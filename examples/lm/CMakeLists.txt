cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH examples_dir)

add_library(lm_settings STATIC model/settings.cpp)
target_include_directories(lm_settings PUBLIC ${examples_dir})
target_link_libraries(lm_settings PUBLIC programs_cpu)

# All that is the same for every model and device: the data, the flags and the loop.
add_library(lm_common STATIC
  app/options.cpp
  app/program.cpp
  app/summary.cpp
  data/dataset.cpp
  data/token_file.cpp
  model/folder.cpp
  train/loop.cpp
  train/sampling.cpp)
set_target_properties(lm_common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(lm_common PUBLIC programs_torch lm_settings PRIVATE shardlib::cli11)
target_compile_options(lm_common PRIVATE $<$<CONFIG:Release>:-O1>)  # it has no maths
# These run once, and optimising them would triple their build time.
set_source_files_properties(app/options.cpp model/settings.cpp PROPERTIES COMPILE_OPTIONS -O0)

if(TARGET examples_onednn)
  add_library(lm_cpu STATIC cpu/device.cpp cpu/multiplier.cpp)
  target_link_libraries(lm_cpu PUBLIC lm_common PRIVATE examples_onednn)
endif()

if(TARGET shardlib::nccl)
  # NVIDIA's wheel has only the versioned library.
  find_path(CUBLAS_INCLUDE_DIR cublas_v2.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUBLAS_ROOT}
            ENV CUBLAS_ROOT PATH_SUFFIXES include)
  find_library(CUBLAS_LIBRARY NAMES cublas libcublas.so.${CUDAToolkit_VERSION_MAJOR}
               HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUBLAS_ROOT} ENV CUBLAS_ROOT PATH_SUFFIXES lib)
  if(NOT CUBLAS_INCLUDE_DIR OR NOT CUBLAS_LIBRARY)
    message(WARNING "shardlib: train_gpt_cuda and train_llama_cuda are left out. They need cuBLAS: "
                    "set CUBLAS_ROOT.")
  endif()
endif()

# add_trainer(NAME): from the folder examples/NAME, the libraries NAME_model and NAME_cpu, and the
# programs train_NAME and train_NAME_cuda.
function(add_trainer name)
  add_library(${name}_model STATIC ${name}/model/config.cpp ${name}/model/tensors.cpp)
  set_target_properties(${name}_model PROPERTIES UNITY_BUILD ON)
  target_link_libraries(${name}_model PUBLIC lm_settings)
  target_compile_options(${name}_model PRIVATE -O0)  # it runs once

  if(TARGET lm_cpu)
    add_library(${name}_cpu STATIC ${name}/cpu/learner.cpp)
    target_link_libraries(${name}_cpu PUBLIC ${name}_model lm_cpu PRIVATE examples_onednn)

    add_executable(train_${name} ${name}/cpu/main.cpp)
    target_link_libraries(train_${name} PRIVATE ${name}_cpu programs_with_mpi)
  endif()

  if(TARGET shardlib::nccl AND CUBLAS_INCLUDE_DIR AND CUBLAS_LIBRARY)
    add_executable(train_${name}_cuda ${name}/cuda/main.cu)
    target_compile_options(train_${name}_cuda PRIVATE
      -Xcompiler=-idirafter,${CUBLAS_INCLUDE_DIR}  # after the toolkit's, of which a wheel has copies
      $<$<CONFIG:Release>:-Xcompiler=-O1>)  # it only queues work
    target_link_libraries(train_${name}_cuda PRIVATE ${name}_model lm_common programs_gpu
                          ${CUBLAS_LIBRARY} programs_with_mpi)
  endif()
endfunction()
