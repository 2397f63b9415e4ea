# What a wheel holds beside the Python files. See pyproject.toml.

# A wheel may move to a machine with an older C++ library, and conda's Python brings its own.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ SHARDLIB_HAS_STATIC_LIBSTDCXX)
if(SHARDLIB_HAS_STATIC_LIBSTDCXX)
  add_link_options(-static-libstdc++)
endif()
add_link_options(LINKER:--as-needed)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

if(TARGET shardlib::libzip)
  find_package(ZLIB REQUIRED)
  add_library(late_libzip STATIC late_libzip.cpp)
  set_target_properties(late_libzip PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_include_directories(late_libzip SYSTEM PRIVATE ${LIBZIP_INCLUDE_DIR})
  target_compile_definitions(late_libzip PRIVATE SHARDLIB_LIBZIP="${LIBZIP_LIBRARY}")
  target_link_libraries(late_libzip PRIVATE programs_cpu ${CMAKE_DL_LIBS})
  set_property(TARGET shardlib::libzip PROPERTY INTERFACE_LINK_LIBRARIES late_libzip ZLIB::ZLIB)
endif()

function(add_package_library name source part)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  shardlib_add_c_library(${name} ${source} ${part})
  # Else its copies of the C++ library and of CUDA's runtime could be confused with PyTorch's.
  target_link_options(${name} PRIVATE LINKER:--version-script=${exports})
  set_target_properties(${name} PROPERTIES LINK_DEPENDS ${exports})
  install(TARGETS ${name} DESTINATION shardlib/lib)
endfunction()

# The first needs neither MPI nor CUDA, so it loads on any machine.
add_package_library(shardlib_c shardlib.cpp programs_cpu)
if(TARGET shardlib_mpi)
  add_package_library(shardlib_c_mpi shardlib.cpp programs_with_mpi)
endif()
if(TARGET programs_gpu)
  add_package_library(shardlib_c_cuda shardlib.cu programs_gpu)
else()
  message(STATUS "shardlib: the package will train on CPUs only. GPUs need nvcc and NCCL.")
endif()

shardlib_add_tools()
install(TARGETS shardlib-ckpt shardlib-plan DESTINATION ${SKBUILD_SCRIPTS_DIR})

# With the headers that ours include, shardlib.get_include() is all that a program needs.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/shardlib ${SHARDLIB_JSON_INCLUDE_DIR}/nlohmann
        DESTINATION shardlib/include)
install(FILES ${SHARDLIB_XXHASH_INCLUDE_DIR}/xxhash.h DESTINATION shardlib/include)
install(FILES ${SHARDLIB_DLPACK_INCLUDE_DIR}/dlpack/dlpack.h DESTINATION shardlib/include/dlpack)
