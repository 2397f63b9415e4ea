# shardlib_find_headers(NAME MAY_FETCH PROBLEM)
# Defines shardlib::NAME for a header-only package: from the including project's own target, else from
# what is installed, else from a pinned version. If it cannot, it sets PROBLEM to what to install.
function(shardlib_find_headers name may_fetch problem)
  # A header, the usual target, Debian's package, the repository and its tag.
  set(of_json nlohmann/json.hpp nlohmann_json::nlohmann_json nlohmann-json3-dev nlohmann/json v3.11.3)
  set(of_xxhash xxhash.h xxHash::xxhash libxxhash-dev Cyan4973/xxHash v0.8.3)
  set(of_dlpack dlpack/dlpack.h dlpack::dlpack libdlpack-dev dmlc/dlpack v1.1)
  set(of_doctest doctest/doctest.h doctest::doctest doctest-dev doctest/doctest v2.4.12)
  set(of_cli11 CLI/CLI.hpp CLI11::CLI11 libcli11-dev CLIUtils/CLI11 v2.4.2)
  list(POP_FRONT of_${name} header usual_target package repository tag)
  string(TOUPPER SHARDLIB_${name}_INCLUDE_DIR variable)

  set(${problem} "" PARENT_SCOPE)
  if(TARGET shardlib::${name})
    return()
  elseif(TARGET ${usual_target})
    add_library(shardlib::${name} INTERFACE IMPORTED GLOBAL)
    target_link_libraries(shardlib::${name} INTERFACE ${usual_target})
    return()
  endif()

  find_path(${variable} ${header})
  if(NOT ${variable} AND may_fetch)
    shardlib_fetch_headers(${name} https://github.com/${repository}.git ${tag} fetched)
    if(fetched)
      find_path(${variable} ${header} PATHS ${fetched} PATH_SUFFIXES include
                NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
    endif()
  endif()
  if(NOT ${variable})
    set(${problem} "shardlib: <${header}> was not found. Install ${package}, or set ${variable}."
        PARENT_SCOPE)
    return()
  endif()
  add_library(shardlib::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(shardlib::${name} INTERFACE ${${variable}})
endfunction()

# The same for this project's own programs, which cannot go on without it.
function(shardlib_require_headers name)
  shardlib_find_headers(${name} ${SHARDLIB_FETCH} missing)
  if(missing AND SHARDLIB_BUILD_PYTHON)
    message(FATAL_ERROR "${missing}")
  elseif(missing)
    message(FATAL_ERROR "${missing} Only the tests and examples need it: see the preset `install`.")
  endif()
endfunction()

# Sets FOLDER to the sources, or to nothing. FetchContent would stop with git's own error if the
# repository were out of reach, so that is tried first.
function(shardlib_fetch_headers name url tag folder)
  set(${folder} "" PARENT_SCOPE)
  execute_process(COMMAND git ls-remote --exit-code ${url} ${tag} TIMEOUT 20
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    message(STATUS "shardlib: ${name} is not installed, and ${url} is out of reach of git")
    return()
  endif()
  message(STATUS "shardlib: ${name} is not installed, so fetching ${tag}")
  include(FetchContent)
  FetchContent_Declare(shardlib_${name} GIT_REPOSITORY ${url} GIT_TAG ${tag} GIT_SHALLOW ON
                       SOURCE_SUBDIR only-the-headers)
  FetchContent_MakeAvailable(shardlib_${name})
  set(${folder} ${shardlib_${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()
