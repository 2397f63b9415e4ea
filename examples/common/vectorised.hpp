#pragma once

#include <shardlib/core/shape.hpp>

namespace examples {

// Each of these compiles a loop for one instruction set. The loop comes by value, so that no store
// can change its pointers.

#ifdef __x86_64__
template <class Loop>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"), flatten)) void run_avx512(
    Loop loop, sl::Range part) {
  loop(part);
}

template <class Loop>
__attribute__((target("avx2,fma"), flatten)) void run_avx2(Loop loop, sl::Range part) {
  loop(part);
}
#endif

template <class Loop>
__attribute__((flatten, noinline)) void run_portable(Loop loop, sl::Range part) {
  loop(part);
}

template <class Loop>
void run_vectorised(Loop const& loop, sl::Range part) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    return run_avx512(loop, part);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_avx2(loop, part);
#endif
  run_portable(loop, part);
}

}  // namespace examples
