option(SHARDLIB_OPTIMISE_FUZZERS "Build the fuzzers to run fast, which takes far longer" OFF)

if(SHARDLIB_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  set(data lm/data/dataset.cpp lm/data/token_file.cpp kg/data/csv_file.cpp kg/data/graph.cpp
           kg/data/triples_file.cpp)
  list(TRANSFORM data PREPEND ${PROJECT_SOURCE_DIR}/examples/)
  add_executable(fuzz EXCLUDE_FROM_ALL main.cpp ${data})
  set_target_properties(fuzz PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(fuzz PRIVATE -fsanitize=fuzzer
                         "$<IF:$<BOOL:${SHARDLIB_OPTIMISE_FUZZERS}>,-O2;-gline-tables-only,-O0>")
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzz OBJECT EXCLUDE_FROM_ALL main.cpp)  # it gives clang-tidy its command
endif()
target_include_directories(fuzz PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(fuzz PRIVATE programs_cpu programs_torch $<TARGET_NAME_IF_EXISTS:programs_csv>)
