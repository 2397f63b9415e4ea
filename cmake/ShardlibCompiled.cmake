# The compiled mode. Its sources are installed with the headers, and are built in the project that
# links them, with that project's compiler and flags.

# shardlib_add_part(NAME INCLUDE_DIR SOURCE...): a static library that is built only if it is linked.
function(shardlib_add_part name include_dir)
  list(TRANSFORM ARGN PREPEND ${include_dir}/shardlib/implementation/)
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${ARGN})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PUBLIC SHARDLIB_COMPILED)
  target_link_libraries(${name} PUBLIC shardlib::shardlib)
endfunction()

# Gives shardlib::compiled a part for each component that has been found so far. A part takes its
# component's headers and none of its libraries, so a program that does not call it needs neither.
function(shardlib_define_compiled include_dir)
  if(NOT TARGET shardlib::compiled)
    shardlib_add_part(shardlib_cpu ${include_dir}  # the longest first
      checkpoint.cpp checkpoint_files.cpp comm.cpp optim.cpp fsdp.cpp embedding.cpp row_rules.cpp
      json.cpp planner.cpp parallel.cpp train.cpp transfer.cpp tensor.cpp reductions.cpp
      core.cpp interop.cpp)
    add_library(shardlib::compiled INTERFACE IMPORTED GLOBAL)
    target_link_libraries(shardlib::compiled INTERFACE shardlib_cpu)
  endif()

  if(TARGET shardlib::mpi AND NOT TARGET shardlib_mpi)
    shardlib_add_part(shardlib_mpi ${include_dir} mpi.cpp)
    shardlib_borrow_headers(shardlib_mpi shardlib::mpi)
    target_link_libraries(shardlib_mpi PUBLIC shardlib_cpu)
    set_property(TARGET shardlib::compiled APPEND PROPERTY INTERFACE_LINK_LIBRARIES shardlib_mpi)
  endif()

  if(TARGET shardlib::cuda AND CMAKE_CUDA_COMPILER_LOADED AND NOT TARGET shardlib_cuda)
    shardlib_add_part(shardlib_device ${include_dir} cuda_device.cpp)
    shardlib_borrow_headers(shardlib_device shardlib::cuda)
    target_link_libraries(shardlib_device PUBLIC shardlib_cpu)
    shardlib_add_part(shardlib_cuda ${include_dir} cuda.cpp)
    shardlib_borrow_headers(shardlib_cuda shardlib::cuda)
    target_link_libraries(shardlib_cuda PUBLIC shardlib_device)
    shardlib_add_part(shardlib_kernels ${include_dir} kernels.cu)
    target_link_libraries(shardlib_kernels PUBLIC shardlib_device PRIVATE shardlib::cuda)
    # The first calls the second. It does not link it, so that the tests can give it other kernels.
    add_library(shardlib_gpu INTERFACE)
    target_link_libraries(shardlib_gpu INTERFACE shardlib_cuda shardlib_kernels)
    set_property(TARGET shardlib::compiled APPEND PROPERTY INTERFACE_LINK_LIBRARIES shardlib_gpu)
  endif()

  if(TARGET shardlib::nccl AND TARGET shardlib_cuda AND NOT TARGET shardlib_nccl)
    shardlib_add_part(shardlib_nccl ${include_dir} nccl.cpp)
    shardlib_borrow_headers(shardlib_nccl shardlib::nccl)
    target_link_libraries(shardlib_nccl PUBLIC shardlib_device)
    set_property(TARGET shardlib::compiled APPEND PROPERTY INTERFACE_LINK_LIBRARIES shardlib_nccl)
  endif()
endfunction()

function(shardlib_borrow_headers part component)
  target_include_directories(${part} SYSTEM PRIVATE
                             $<TARGET_PROPERTY:${component},INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(${part} PRIVATE
                             $<TARGET_PROPERTY:${component},INTERFACE_COMPILE_DEFINITIONS>)
endfunction()
