shardlib_require(CLI11)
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
