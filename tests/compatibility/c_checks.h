#ifndef SHARDLIB_TESTS_C_CHECKS_H
#define SHARDLIB_TESTS_C_CHECKS_H

#include <shardlib/interop/c.h>

#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == SHARDLIB_OK)

static inline void check(int holds, char const* text, char const* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: %s failed. %s\n", file, line, text, shardlib_last_error());
  abort();
}

static inline int is_about(double value, double expected) {
  return value > expected - 1e-5 && value < expected + 1e-5;
}

#endif
