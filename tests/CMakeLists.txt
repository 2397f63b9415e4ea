shardlib_require(doctest)

add_library(test_main STATIC support/main.cpp)
target_include_directories(test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC shardlib::shardlib doctest::doctest shardlib_checks)

add_library(cpu_backend STATIC support/cpu/backend.cpp)
target_include_directories(cpu_backend PUBLIC support/cpu)
target_link_libraries(cpu_backend PUBLIC test_main)
