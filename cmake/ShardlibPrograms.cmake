# `shardlib_checks` carries the warnings and sanitizers of this project's own programs.

if(TARGET shardlib::cuda)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
endif()

set(shardlib_warnings -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion)
if(SHARDLIB_WARNINGS_AS_ERRORS)
  list(APPEND shardlib_warnings -Werror)
endif()
list(JOIN shardlib_warnings "," shardlib_host_warnings)

add_library(shardlib_checks INTERFACE)
target_compile_options(shardlib_checks INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:${shardlib_warnings};-Wpedantic>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${shardlib_host_warnings}>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${SHARDLIB_WARNINGS_AS_ERRORS}>>:--Werror=all-warnings>")

if(SHARDLIB_SANITIZE)
  target_compile_options(shardlib_checks INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SHARDLIB_SANITIZE};-fno-sanitize-recover=all>")
  target_link_options(shardlib_checks INTERFACE -fsanitize=${SHARDLIB_SANITIZE})
endif()
