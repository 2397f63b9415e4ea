shardlib_require(CLI11)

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
  message(WARNING "shardlib: train_gpt and train_kg are left out. They need oneDNN (libdnnl-dev) "
                  "and OpenMP.")
endif()
add_subdirectory(gpt)

add_executable(shardlib-ckpt ckpt/main.cpp)
target_link_libraries(shardlib-ckpt PRIVATE shardlib::shardlib shardlib_checks CLI11::CLI11)
target_compile_options(shardlib-ckpt PRIVATE $<$<CONFIG:Release>:-O1>)  # it waits for the disk

# The code that the manual shows.
add_executable(manual manual.cpp)
target_link_libraries(manual PRIVATE shardlib::shardlib shardlib_checks)
target_compile_options(manual PRIVATE -O0)
if(SHARDLIB_BUILD_TESTS)
  add_test(NAME manual COMMAND manual)
endif()
