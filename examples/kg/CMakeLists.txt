if(NOT TARGET programs_csv)
  message(WARNING "shardlib: train_kg is left out. It needs libcsv (libcsv-dev).")
  return()
endif()

cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH examples_dir)
cmake_path(GET CMAKE_CURRENT_BINARY_DIR PARENT_PATH programs_dir)

# The data and the maths, which know nothing of sharding.
add_library(kg_model STATIC
  data/csv_file.cpp
  data/graph.cpp
  data/triples_file.cpp
  model/encoded.cpp
  model/losses.cpp
  model/ranking.cpp
  model/scorer.cpp)
set_target_properties(kg_model PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(kg_model PUBLIC ${examples_dir})
target_link_libraries(kg_model PUBLIC programs_cpu PRIVATE examples_onednn programs_csv)

add_executable(train_kg app/main.cpp app/options.cpp)
target_link_libraries(train_kg PRIVATE kg_model shardlib::cli11 programs_with_mpi)
set_target_properties(train_kg PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${programs_dir})
set_source_files_properties(app/options.cpp PROPERTIES COMPILE_OPTIONS -O0)  # it runs once
set_source_files_properties(app/main.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
