cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH examples_dir)
cmake_path(GET CMAKE_CURRENT_BINARY_DIR PARENT_PATH programs_dir)

# All that is the same on every device: the model's names, the data, the flags and the loop.
add_library(gpt_common STATIC
  app/options.cpp
  app/program.cpp
  app/summary.cpp
  data/dataset.cpp
  data/token_file.cpp
  model/config.cpp
  model/folder.cpp
  model/tensors.cpp
  train/loop.cpp
  train/sampling.cpp)
set_target_properties(gpt_common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(gpt_common PUBLIC ${examples_dir})
target_link_libraries(gpt_common PUBLIC programs_torch programs_cpu PRIVATE shardlib::cli11)
target_compile_options(gpt_common PRIVATE $<$<CONFIG:Release>:-O1>)  # it has no maths
# These run once, and optimising them would triple their build time.
set_source_files_properties(app/options.cpp model/config.cpp PROPERTIES COMPILE_OPTIONS -O0)

if(TARGET examples_onednn)
  add_library(gpt_cpu STATIC cpu/device.cpp cpu/learner.cpp cpu/multiplier.cpp)
  target_link_libraries(gpt_cpu PUBLIC gpt_common PRIVATE examples_onednn)

  add_executable(train_gpt cpu/main.cpp)
  target_link_libraries(train_gpt PRIVATE gpt_cpu programs_with_mpi)
  set_target_properties(train_gpt PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${programs_dir})
endif()

if(NOT TARGET shardlib::nccl)
  return()
endif()
# NVIDIA's wheel has only the versioned library.
find_path(CUBLAS_INCLUDE_DIR cublas_v2.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUBLAS_ROOT}
          ENV CUBLAS_ROOT PATH_SUFFIXES include)
find_library(CUBLAS_LIBRARY NAMES cublas libcublas.so.${CUDAToolkit_VERSION_MAJOR}
             HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUBLAS_ROOT} ENV CUBLAS_ROOT PATH_SUFFIXES lib)
if(CUBLAS_INCLUDE_DIR AND CUBLAS_LIBRARY)
  add_executable(train_gpt_cuda cuda/main.cu)
  # After the toolkit's headers, of which a wheel has copies.
  target_compile_options(train_gpt_cuda PRIVATE -Xcompiler=-idirafter,${CUBLAS_INCLUDE_DIR})
  target_compile_options(train_gpt_cuda PRIVATE $<$<CONFIG:Release>:-Xcompiler=-O1>)  # it only queues work
  target_link_libraries(train_gpt_cuda PRIVATE gpt_common programs_gpu ${CUBLAS_LIBRARY}
                        programs_with_mpi)
  set_target_properties(train_gpt_cuda PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${programs_dir})
else()
  message(WARNING "shardlib: train_gpt_cuda is left out. It needs cuBLAS: set CUBLAS_ROOT.")
endif()
