shardlib_require(doctest)

add_library(test_main STATIC support/main.cpp)
target_include_directories(test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC shardlib::shardlib doctest::doctest shardlib_checks)

add_library(cpu_backend STATIC support/cpu/backend.cpp)
target_include_directories(cpu_backend PUBLIC support/cpu)
target_link_libraries(cpu_backend PUBLIC test_main)

if(TARGET shardlib::nccl)
  add_subdirectory(cuda_double)

  # Compiles CUDA sources with the host compiler, and runs them on the double.
  add_library(cuda_double_backend INTERFACE)
  target_include_directories(cuda_double_backend INTERFACE support/double)
  target_link_libraries(cuda_double_backend INTERFACE cuda_double shardlib::shardlib)
endif()

if(SHARDLIB_BUILD_EXAMPLES AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/examples/CMakeLists.txt)
  add_subdirectory(examples)
endif()
