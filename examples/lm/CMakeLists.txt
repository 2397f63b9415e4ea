# All that is the same for every model and device: the data, the flags and the loop.
add_library(lm_common STATIC
  app/options.cpp
  app/program.cpp
  app/summary.cpp
  data/dataset.cpp
  data/token_file.cpp
  model/folder.cpp
  train/learner.cpp
  train/loop.cpp
  train/origin.cpp
  train/sampling.cpp)
set_target_properties(lm_common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(lm_common PUBLIC programs_torch lm_settings PRIVATE shardlib::cli11)
target_compile_options(lm_common PRIVATE $<$<CONFIG:Release>:-O1>)  # it has no maths
# It runs once, and optimising it would triple its build time.
set_source_files_properties(app/options.cpp PROPERTIES COMPILE_OPTIONS -O0)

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
  shardlib_add_model(${name})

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
