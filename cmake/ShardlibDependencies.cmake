include(FetchContent)

set(shardlib_source_of_nlohmann_json https://github.com/nlohmann/json.git v3.11.3)
set(shardlib_source_of_doctest https://github.com/doctest/doctest.git v2.4.12)
set(shardlib_source_of_CLI11 https://github.com/CLIUtils/CLI11.git v2.4.2)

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
