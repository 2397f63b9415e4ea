#pragma once

#include <shardlib/core/config.hpp>

#include <cstddef>

// Non-temporal stores, which do not read the lines that they overwrite. Where the processor has
// none, they are ordinary stores.

namespace shardlib::detail {

inline constexpr int uncached_line_bytes = 64;

/// Copies one line, to a multiple of 16 bytes.
SHARDLIB_INLINE void copy_line_uncached(void* to, void const* from) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  using Lanes [[gnu::vector_size(16), gnu::may_alias]] = long long;
  SHARDLIB_UNROLL
  for (std::size_t i = 0; i < uncached_line_bytes / sizeof(Lanes); ++i) {
    Lanes lanes;
    __builtin_memcpy(&lanes, static_cast<char const*>(from) + i * sizeof(Lanes), sizeof(lanes));
    asm("movntdq %1, %0" : "=m"(static_cast<Lanes*>(to)[i]) : "x"(lanes));
  }
#else
  __builtin_memcpy(to, from, uncached_line_bytes);
#endif
}

/// Makes this thread's uncached stores visible to others, which a later release would not do.
SHARDLIB_INLINE void finish_uncached_stores() {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  asm volatile("sfence" ::: "memory");
#endif
}

}  // namespace shardlib::detail
