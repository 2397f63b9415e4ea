#pragma once

#include <shardlib/core/version.h>

#include <cstdint>

/// @file
/// The annotations for code that kernels call, and the namespace.

/// Marks a function that kernels may call. Only the annotation depends on the compiler, never the
/// body, so g++ and nvcc files agree on every definition.
#ifdef __CUDACC__
#define SHARDLIB_HOST_DEVICE __host__ __device__
#else
#define SHARDLIB_HOST_DEVICE
#endif

/// Marks an element formula. It is compiled as part of the loop that calls it, and so for that
/// loop's instruction set.
#define SHARDLIB_INLINE SHARDLIB_HOST_DEVICE __attribute__((always_inline)) inline

// The macros below are not public.

// Marks a function that a .ipp file defines. Without SHARDLIB_COMPILED each header includes its
// .ipp, and with it only the files of implementation/ do. A virtual function has it in its class
// too, or every file would compile the class's table and all that it calls.
#ifdef SHARDLIB_COMPILED
#define SHARDLIB_BODY
#else
#define SHARDLIB_BODY inline
#endif

// Marks what runs at set-up or on an error. One copy of it shortens builds. It is not `cold`,
// which would make g++ optimise for size all that follows the call, the engine's loop included.
#define SHARDLIB_NOINLINE __attribute__((noinline))

// Marks a function whose static variable belongs to the process. The dynamic linker then keeps one,
// however many shared libraries hold a copy of shardlib.
#define SHARDLIB_PROCESS_WIDE __attribute__((visibility("default")))

// Keeps a rare loop small, so that it does not cost a GPU kernel its registers.
#ifdef __CUDA_ARCH__
#define SHARDLIB_NO_UNROLL _Pragma("unroll 1")
#else
#define SHARDLIB_NO_UNROLL
#endif

// Unrolls a short loop over packs, so that an array of them stays in registers.
#if defined(__CUDA_ARCH__) || defined(__clang__)
#define SHARDLIB_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define SHARDLIB_UNROLL
#else
#define SHARDLIB_UNROLL _Pragma("GCC unroll 8")
#endif

/// All of the library. `sl` is its short name, and whatever is in `detail` may change.
namespace shardlib {

/// Counts and positions of elements.
using Index = std::int64_t;

namespace detail {

// Every file defines this symbol, and linkers refuse one that is thread-local in only some files.
// Their error shows its name.
// NOLINTBEGIN(misc-definitions-in-headers)
// clang-format off
[[gnu::used, gnu::weak]]
#ifdef SHARDLIB_COMPILED
thread_local
#endif
char build_mode asm("shardlib_needs_SHARDLIB_COMPILED_defined_in_every_file_or_in_none") = 0;
// clang-format on
// NOLINTEND(misc-definitions-in-headers)

#ifdef SHARDLIB_COMPILED
// If the bodies are missing, this name stands among the linker's errors.
extern char const bodies asm("shardlib_needs_implementation_hpp_in_one_file_or_shardlib_compiled");
[[gnu::used, gnu::retain]] inline constexpr char const* needs_bodies = &bodies;
#endif

template <class T>
SHARDLIB_INLINE constexpr T ceil_div(T value, T divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <class T>
SHARDLIB_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// std::bit_cast, for kernels too.
template <class To, class From>
SHARDLIB_INLINE To bit_cast(From const& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_NO_SHORT_NAME
/// The short name. Define `SHARDLIB_NO_SHORT_NAME` if another library has it.
namespace sl = shardlib;
#endif
