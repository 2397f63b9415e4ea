# Defines shardlib::mpi if MPI is found. Linking it lets `connect` use MPI.

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI 3.0 QUIET COMPONENTS CXX)
if(NOT MPI_CXX_FOUND)
  message(STATUS "shardlib: MPI was not found, so there is no shardlib::mpi")
  return()
endif()

add_library(shardlib_mpi INTERFACE)
add_library(shardlib::mpi ALIAS shardlib_mpi)
target_compile_definitions(shardlib_mpi INTERFACE SHARDLIB_WITH_MPI)
target_link_libraries(shardlib_mpi INTERFACE shardlib::shardlib MPI::MPI_CXX)
