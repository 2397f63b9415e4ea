include(FetchContent)

set(shardlib_source_of_nlohmann_json https://github.com/nlohmann/json.git v3.11.3)
set(shardlib_source_of_doctest https://github.com/doctest/doctest.git v2.4.12)
set(shardlib_source_of_CLI11 https://github.com/CLIUtils/CLI11.git v2.4.2)

# Distributions ship xxHash with no CMake package, and only its header is needed.
function(shardlib_require_xxhash)
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
  if(XXHASH_INCLUDE_DIR)
    return()
  endif()
  message(STATUS "shardlib: xxHash is not installed, so fetching v0.8.3")
  FetchContent_Declare(xxhash GIT_REPOSITORY https://github.com/Cyan4973/xxHash.git GIT_TAG v0.8.3
                       GIT_SHALLOW ON SOURCE_SUBDIR only-the-header)
  FetchContent_MakeAvailable(xxhash)
  set(XXHASH_INCLUDE_DIR ${xxhash_SOURCE_DIR} PARENT_SCOPE)
endfunction()

# Finds a header-only package, or else fetches its pinned version.
macro(shardlib_require package)
  if(NOT TARGET ${package}::${package})
    find_package(${package} QUIET)
  endif()
  if(NOT TARGET ${package}::${package})
    list(GET shardlib_source_of_${package} 0 shardlib_repository)
    list(GET shardlib_source_of_${package} 1 shardlib_tag)
    message(STATUS "shardlib: ${package} is not installed, so fetching ${shardlib_tag}")
    FetchContent_Declare(${package} GIT_REPOSITORY ${shardlib_repository} GIT_TAG ${shardlib_tag}
                         GIT_SHALLOW ON)
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()
