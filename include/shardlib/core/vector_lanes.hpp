#pragma once

#include <shardlib/core/lanes.hpp>

#include <cstdint>

// SIMD lanes on GCC's vector extensions. Vectors are passed by reference, so the calling
// convention does not depend on the instruction set. The few instructions that the extensions
// cannot spell are inline assembly, which spares users both <immintrin.h> and maths flags.

namespace shardlib {

/// The instruction set of the CPU's kernels, from slowest to fastest. All give the same bits.
enum class Simd : std::uint8_t { scalar, portable, avx2, avx512 };

/// The fastest that this processor has.
inline Simd best_simd() {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    return Simd::avx512;
  }
  if (__builtin_cpu_supports("avx2")) return Simd::avx2;  // every such processor has F16C too
#endif
  return Simd::portable;
}

}  // namespace shardlib

#ifndef __CUDA_ARCH__  // nvcc's device pass rejects vector types
namespace shardlib::detail {

/// Copies a vector from or to memory of any alignment.
template <class To, class From>
__attribute__((always_inline)) inline void copy_vector(To* to, From const* from) {
  __builtin_memcpy(to, from, sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From));
}

// The primitives that read the same on every instruction set. This is a macro because a target
// attribute cannot depend on a template argument.
// clang-format off
#define SHARDLIB_VECTOR_PRIMITIVES(Width, Target)                                                 \
  static constexpr int width = Width;                                                             \
  using Vector = float __attribute__((vector_size(4 * Width)));                                   \
  using Words = std::uint32_t __attribute__((vector_size(4 * Width)));                            \
  using Halves = std::uint16_t __attribute__((vector_size(2 * Width)));                           \
  Target static void broadcast(Vector& a, float value) {                                          \
    a = reinterpret_cast<Vector>(Words{} + bit_cast<std::uint32_t>(value));                       \
  }                                                                                               \
  Target static void add(Vector& a, Vector const& b) { a += b; pin(a); }                          \
  Target static void subtract(Vector& a, Vector const& b) { a -= b; pin(a); }                     \
  Target static void multiply(Vector& a, Vector const& b) { a *= b; pin(a); }                     \
  template <class Bits> Target static void edit_bits(Vector& a) {                                 \
    auto bits = reinterpret_cast<Words>(a);                                                       \
    Bits::edit(bits);                                                                             \
    a = reinterpret_cast<Vector>(bits);                                                           \
  }                                                                                               \
  Target static void keep_larger(Vector& a, Vector const& b) {                                    \
    auto x = reinterpret_cast<Words>(a);                                                          \
    auto y = reinterpret_cast<Words>(b);                                                          \
    make_ordered(x);                                                                              \
    make_ordered(y);                                                                              \
    a = y > x ? b : a;                                                                            \
  }                                                                                               \
  Target static void keep_larger_magnitude(Vector& a, Vector const& b) {                          \
    Words const x = reinterpret_cast<Words>(a) & 0x7fffffffU;                                     \
    Words const y = reinterpret_cast<Words>(b) & 0x7fffffffU;                                     \
    a = reinterpret_cast<Vector>(x > y ? x : y);                                                  \
  }                                                                                               \
  Target static void take_where_same(Vector& a, Vector const& b, Vector const& c) {               \
    auto const x = reinterpret_cast<Words>(b);                                                    \
    auto const y = reinterpret_cast<Words>(c);                                                    \
    a = reinterpret_cast<Vector>(x == y ? x : reinterpret_cast<Words>(a));                        \
  }                                                                                               \
  Target static void dither(Vector& a, std::uint32_t low_bits, std::uint32_t position,            \
                            std::uint32_t key) {                                                  \
    Words lanes{};                                                                                \
    for (int i = 0; i < Width; ++i) lanes[i] = static_cast<std::uint32_t>(i);                     \
    auto bits = reinterpret_cast<Words>(a);                                                       \
    dither_bits<Words>(bits, low_bits, lanes + position, key);                                    \
    a = reinterpret_cast<Vector>(bits);                                                           \
  }                                                                                               \
  Target static void pin(Vector& a) { SHARDLIB_PIN(a); }                                          \
  Target static void load(Vector& a, float const* from) { copy_vector(&a, from); }                \
  Target static void store(float* to, Vector const& a) { copy_vector(to, &a); }
// clang-format on

/// Sixteen bytes, which every 64-bit processor has.
struct PortableLanes {
  SHARDLIB_VECTOR_PRIMITIVES(4, )

#ifdef __x86_64__
  static void divide(Vector& a, Vector const& b) { asm("divps %1, %0" : "+x"(a) : "x"(b)); }
  static void sqrt(Vector& a) { asm("sqrtps %0, %0" : "+x"(a)); }
#else
  static void divide(Vector& a, Vector const& b) {
    a /= b;
    pin(a);
  }
  static void sqrt(Vector& a) {
    for (int i = 0; i < width; ++i) a[i] = ieee::sqrt(a[i]);
  }
#endif

  static float sum(Vector const& a) {
    return ieee::add(ieee::add(a[0], a[2]), ieee::add(a[1], a[3]));
  }

  static void load(Vector& a, bf16 const* from) {
    Halves halves;
    copy_vector(&halves, from);
    a = reinterpret_cast<Vector>(__builtin_convertvector(halves, Words) << 16);
  }
  static void store(bf16* to, Vector const& a) {
    auto words = reinterpret_cast<Words>(a);
    round_to_bf16(words);
    Halves const halves = __builtin_convertvector(words, Halves);
    copy_vector(to, &halves);
  }

  // These are long, and a kernel that branches on its dtype would have many copies of them.
  SHARDLIB_NOINLINE static void load(Vector& a, fp16 const* from) {
    Halves halves;
    copy_vector(&halves, from);
    a = reinterpret_cast<Vector>(Words{widen_fp16(halves[0]), widen_fp16(halves[1]),
                                       widen_fp16(halves[2]), widen_fp16(halves[3])});
  }
  SHARDLIB_NOINLINE static void store(fp16* to, Vector const& a) {
    Halves const halves{fp16{a[0]}.bits, fp16{a[1]}.bits, fp16{a[2]}.bits, fp16{a[3]}.bits};
    copy_vector(to, &halves);
  }
};

#ifdef __x86_64__

#define SHARDLIB_AVX2 __attribute__((target("avx2,f16c")))
#define SHARDLIB_AVX512 __attribute__((target("avx2,f16c,avx512f,avx512bw,avx512vl")))

// bf16 is rounded with integers because the AVX512-BF16 instruction flushes subnormals.
#define SHARDLIB_AVX_PRIMITIVES(Width, Target, Narrower)                  \
  SHARDLIB_VECTOR_PRIMITIVES(Width, Target)                               \
  using HalfLanes = Narrower;                                             \
  Target static void divide(Vector& a, Vector const& b) {                 \
    asm("vdivps %1, %0, %0" : "+x"(a) : "x"(b));                          \
  }                                                                       \
  Target static void sqrt(Vector& a) { asm("vsqrtps %0, %0" : "+x"(a)); } \
  Target static float sum(Vector const& a) {                              \
    Narrower::Vector low;                                                 \
    Narrower::Vector high;                                                \
    split(a, low, high);                                                  \
    Narrower::add(low, high);                                             \
    return Narrower::sum(low);                                            \
  }                                                                       \
  Target static void load(Vector& a, bf16 const* from) {                  \
    Halves halves;                                                        \
    copy_vector(&halves, from);                                           \
    Words words;                                                          \
    asm("vpmovzxwd %1, %0" : "=x"(words) : "x"(halves));                  \
    a = reinterpret_cast<Vector>(words << 16);                            \
  }                                                                       \
  Target static void store(bf16* to, Vector const& a) {                   \
    auto words = reinterpret_cast<Words>(a);                              \
    round_to_bf16(words);                                                 \
    Halves const halves = __builtin_convertvector(words, Halves);         \
    copy_vector(to, &halves);                                             \
  }                                                                       \
  Target static void load(Vector& a, fp16 const* from) {                  \
    Halves halves;                                                        \
    copy_vector(&halves, from);                                           \
    asm("vcvtph2ps %1, %0" : "=x"(a) : "x"(halves));                      \
  }                                                                       \
  Target static void store(fp16* to, Vector const& a) {                   \
    Halves halves;                                                        \
    asm("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(a));                  \
    copy_vector(to, &halves);                                             \
  }

struct Avx2Lanes {
  SHARDLIB_AVX_PRIMITIVES(8, SHARDLIB_AVX2, PortableLanes)

  SHARDLIB_AVX2 static void split(Vector const& a, PortableLanes::Vector& low,
                                  PortableLanes::Vector& high) {
    asm("vextractf128 $1, %1, %0" : "=x"(high) : "x"(a));
    __builtin_memcpy(&low, &a, sizeof(low));
  }
};

struct Avx512Lanes {
  SHARDLIB_AVX_PRIMITIVES(16, SHARDLIB_AVX512, Avx2Lanes)

  SHARDLIB_AVX512 static void split(Vector const& a, Avx2Lanes::Vector& low,
                                    Avx2Lanes::Vector& high) {
    asm("vextractf64x4 $1, %1, %0" : "=x"(high) : "x"(a));
    __builtin_memcpy(&low, &a, sizeof(low));
  }
};

#undef SHARDLIB_AVX_PRIMITIVES
#endif  // __x86_64__
#undef SHARDLIB_VECTOR_PRIMITIVES

}  // namespace shardlib::detail
#endif  // __CUDA_ARCH__
