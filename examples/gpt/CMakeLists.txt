shardlib_require(CLI11)
cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH examples_dir)
cmake_path(GET CMAKE_CURRENT_BINARY_DIR PARENT_PATH programs_dir)

# All that is the same on every device: the model's names, the data, the flags and the loop.
add_library(gpt_common STATIC
  app/options.cpp
  app/printable.cpp
  app/program.cpp
  app/progress.cpp
  app/step_log.cpp
  app/summary.cpp
  data/dataset.cpp
  data/token_file.cpp
  model/config.cpp
  model/folder.cpp
  model/tensors.cpp
  train/loop.cpp
  train/sampling.cpp)
target_include_directories(gpt_common PUBLIC ${examples_dir})
target_link_libraries(gpt_common PUBLIC shardlib::shardlib shardlib_checks PRIVATE CLI11::CLI11)
# These run once, and optimising them would triple their build time.
set_source_files_properties(app/options.cpp model/config.cpp PROPERTIES COMPILE_OPTIONS -O0)

# oneDNN's own CMake package insists on OpenCL's headers, which the CPU engine does not need.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp)
find_library(DNNL_LIBRARY dnnl)
find_package(OpenMP COMPONENTS CXX)
if(DNNL_INCLUDE_DIR AND DNNL_LIBRARY AND OpenMP_CXX_FOUND)
  add_library(gpt_cpu STATIC cpu/device.cpp cpu/learner.cpp cpu/multiplier.cpp)
  target_include_directories(gpt_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
  target_link_libraries(gpt_cpu PUBLIC gpt_common PRIVATE ${DNNL_LIBRARY} OpenMP::OpenMP_CXX)
  # They let loops with selections vectorise, and change no result.
  target_compile_options(gpt_cpu PRIVATE -fno-math-errno -fno-trapping-math)

  add_executable(train_gpt cpu/main.cpp)
  target_link_libraries(train_gpt PRIVATE gpt_cpu)
  set_target_properties(train_gpt PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${programs_dir})
else()
  message(WARNING "shardlib: train_gpt is left out. It needs oneDNN (libdnnl-dev) and OpenMP.")
endif()

if(TARGET shardlib::nccl AND TARGET CUDA::cublas)
  add_executable(train_gpt_cuda cuda/main.cu)
  target_link_libraries(train_gpt_cuda PRIVATE gpt_common shardlib::nccl CUDA::cublas)
  set_target_properties(train_gpt_cuda PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${programs_dir})
elseif(TARGET shardlib::nccl)
  message(WARNING "shardlib: train_gpt_cuda is left out. It needs cuBLAS.")
endif()
