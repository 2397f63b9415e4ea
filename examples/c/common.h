/* How the examples in C pass errors on, and report them. */
#ifndef EXAMPLES_C_COMMON_H
#define EXAMPLES_C_COMMON_H

#include <shardlib/interop/c.h>

#include <stdio.h>

/* Returns a call's error code to the caller, and so at last to shardlib_launch. */
#define TRY(call)                             \
  do {                                        \
    int const status = (call);                \
    if (status != SHARDLIB_OK) return status; \
  } while (0)

/* What `main` returns, given what shardlib_launch has. */
static inline int exit_status(int status) {
  if (status != SHARDLIB_OK) {
    fprintf(stderr, "error: %s\n", shardlib_last_error());
    return 1;
  }
  if (fflush(stdout) == 0 && !ferror(stdout)) return 0;
  fprintf(stderr, "error: some of the standard output could not be written.\n");
  return 1;
}

#endif
