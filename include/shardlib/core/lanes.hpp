#pragma once

#include <shardlib/core/dtype.hpp>

#include <cmath>
#include <cstdint>
#include <type_traits>

// A "lanes" type supplies the handful of primitives behind a `Pack`. This file has the ones made
// of scalars, for GPUs and for the tails of loops; vector_lanes.hpp has the SIMD ones.

// Hides a result from the optimiser, at no cost. No multiply-add is then fused and no sum is
// reordered, whatever the user's flags, and so all instruction sets give the same bits.
#if defined(__x86_64__)
#define SHARDLIB_PIN(value) asm("" : "+x"(value))
#elif defined(__aarch64__)
#define SHARDLIB_PIN(value) asm("" : "+w"(value))
#else
#define SHARDLIB_PIN(value) asm("" : "+m"(value))
#endif

namespace shardlib::detail {

/// IEEE operations that round once each and are never fused.
namespace ieee {
// clang-format off
#ifdef __CUDA_ARCH__
SHARDLIB_INLINE float add(float a, float b) { return __fadd_rn(a, b); }
SHARDLIB_INLINE float subtract(float a, float b) { return __fsub_rn(a, b); }
SHARDLIB_INLINE float multiply(float a, float b) { return __fmul_rn(a, b); }
SHARDLIB_INLINE float divide(float a, float b) { return __fdiv_rn(a, b); }
SHARDLIB_INLINE float sqrt(float a) { return __fsqrt_rn(a); }
#else
SHARDLIB_INLINE float pinned(float a) { SHARDLIB_PIN(a); return a; }
SHARDLIB_INLINE float add(float a, float b) { return pinned(a + b); }
SHARDLIB_INLINE float subtract(float a, float b) { return pinned(a - b); }
SHARDLIB_INLINE float multiply(float a, float b) { return pinned(a * b); }
// Fast-math would turn a division by a constant, or a repeated one, into a multiplication.
SHARDLIB_INLINE float divide(float a, float b) { asm volatile("" : "+m"(b)); return pinned(a / b); }
SHARDLIB_INLINE float sqrt(float a) { return pinned(::sqrtf(a)); }
#endif
// clang-format on
}  // namespace ieee

/// The widest load or store of a GPU thread.
inline constexpr std::size_t access_bytes = 16;

template <class... Pointers>
SHARDLIB_INLINE bool are_aligned(Pointers... pointers) {
  return (reinterpret_cast<std::uintptr_t>(pointers) | ...) % access_bytes == 0;
}

/// One load or store of any type's bits.
template <std::size_t Bytes>
struct __attribute__((aligned(Bytes), may_alias)) RawBytes {
  using Word = std::conditional_t<Bytes == 2, std::uint16_t, std::uint32_t>;
  Word words[Bytes / sizeof(Word)];

  SHARDLIB_INLINE void store(void* to) const {
#ifdef __CUDA_ARCH__
    // nvcc stores several words one by one if the pointer was read from memory, but not one
    // integer.
    if constexpr (Bytes >= 8) {
      struct __attribute__((may_alias)) Whole {
        std::conditional_t<Bytes == 8, std::uint64_t, __uint128_t> bits;
      } whole{};
      for (std::size_t i = Bytes / sizeof(Word); i-- > 0;) whole.bits = whole.bits << 32 | words[i];
      *static_cast<Whole*>(to) = whole;
      return;
    }
#endif
    *static_cast<RawBytes*>(to) = *this;
  }
};

/// Turns the bits of floats into those of -1, 0 or 1. `Words` is one word, or a vector of them.
struct KeepSign {
  template <class Words>
  SHARDLIB_INLINE static void edit(Words& bits) {
    Words const is_nonzero = ((bits & 0x7fffffffU) + 0x7fffffffU) >> 31;
    bits = ((bits & 0x80000000U) | 0x3f800000U) & (0U - is_nonzero);
  }
};

/// Turns the bits of floats that are subnormal in fp16 into those of its least normal value, and
/// all others into zero. Signs stay.
struct LeastNormalFp16 {
  template <class Words>
  SHARDLIB_INLINE static void edit(Words& bits) {
    Words const is_subnormal = ((bits & 0x7fffffffU) - 0x38800000U) >> 31;
    bits = (bits & 0x80000000U) | (0x38800000U & (0U - is_subnormal));
  }
};

/// Turns the bits of floats into unsigned numbers that order as the floats do.
template <class Words>
SHARDLIB_INLINE void make_ordered(Words& bits) {
  bits ^= (0U - (bits >> 31)) | 0x80000000U;
}

/// The group of a CPU's thread, which shares its rows with no other. See lane_group.hpp.
struct OneThread {
  static constexpr int held = 1;

  SHARDLIB_INLINE static constexpr int size() { return 1; }
  template <class Work>
  SHARDLIB_INLINE static void each_lane(Work const& work) {
    work(0);
  }
  SHARDLIB_INLINE static void sync() {}
};

/// `Width` separate floats, in one of a group of `Threads`. Memory moves up to 16 bytes at a time,
/// and must be so aligned.
template <int Width, class Threads = OneThread>
struct ScalarLanes {
  static constexpr int width = Width;
  struct Vector {
    float lane[Width];
  };

  SHARDLIB_INLINE static void broadcast(Vector& a, float value) {
    for (int i = 0; i < Width; ++i) a.lane[i] = value;
  }
  SHARDLIB_INLINE static void add(Vector& a, Vector const& b) {
    for (int i = 0; i < Width; ++i) a.lane[i] = ieee::add(a.lane[i], b.lane[i]);
  }
  SHARDLIB_INLINE static void subtract(Vector& a, Vector const& b) {
    for (int i = 0; i < Width; ++i) a.lane[i] = ieee::subtract(a.lane[i], b.lane[i]);
  }
  SHARDLIB_INLINE static void multiply(Vector& a, Vector const& b) {
    for (int i = 0; i < Width; ++i) a.lane[i] = ieee::multiply(a.lane[i], b.lane[i]);
  }
  SHARDLIB_INLINE static void divide(Vector& a, Vector const& b) {
    for (int i = 0; i < Width; ++i) a.lane[i] = ieee::divide(a.lane[i], b.lane[i]);
  }
  SHARDLIB_INLINE static void sqrt(Vector& a) {
    for (int i = 0; i < Width; ++i) a.lane[i] = ieee::sqrt(a.lane[i]);
  }

  template <class Bits>
  SHARDLIB_INLINE static void edit_bits(Vector& a) {
    for (int i = 0; i < Width; ++i) {
      auto bits = bit_cast<std::uint32_t>(a.lane[i]);
      Bits::edit(bits);
      a.lane[i] = bit_cast<float>(bits);
    }
  }

  SHARDLIB_INLINE static void keep_larger(Vector& a, Vector const& b) {
    for (int i = 0; i < Width; ++i) {
      auto x = bit_cast<std::uint32_t>(a.lane[i]);
      auto y = bit_cast<std::uint32_t>(b.lane[i]);
      make_ordered(x);
      make_ordered(y);
      // Undoing the order of the larger, unlike choosing a lane, compiles to no branch.
      std::uint32_t const larger = x > y ? x : y;
      a.lane[i] = bit_cast<float>(larger ^ (((larger >> 31) - 1U) | 0x80000000U));
    }
  }

  SHARDLIB_INLINE static void keep_larger_magnitude(Vector& a, Vector const& b) {
    for (int i = 0; i < Width; ++i) {
      std::uint32_t const x = bit_cast<std::uint32_t>(a.lane[i]) & 0x7fffffffU;
      std::uint32_t const y = bit_cast<std::uint32_t>(b.lane[i]) & 0x7fffffffU;
      a.lane[i] = bit_cast<float>(x > y ? x : y);
    }
  }

  SHARDLIB_INLINE static void take_where_same(Vector& a, Vector const& b, Vector const& c) {
    for (int i = 0; i < Width; ++i) {
      if (bit_cast<std::uint32_t>(b.lane[i]) == bit_cast<std::uint32_t>(c.lane[i]))
        a.lane[i] = b.lane[i];
    }
  }

  SHARDLIB_INLINE static void dither(Vector& a, std::uint32_t low_bits, std::uint32_t position,
                                     std::uint32_t key) {
    for (int i = 0; i < Width; ++i) {
      auto bits = bit_cast<std::uint32_t>(a.lane[i]);
      dither_bits(bits, low_bits, position + static_cast<std::uint32_t>(i), key);
      a.lane[i] = bit_cast<float>(bits);
    }
  }

  /// Adds the upper half of the lanes to the lower half until one is left.
  SHARDLIB_INLINE static float sum(Vector const& a) {
    if constexpr (Width == 1) {
      return a.lane[0];
    } else {
      typename ScalarLanes<Width / 2>::Vector half;
      for (int i = 0; i < Width / 2; ++i) {
        half.lane[i] = ieee::add(a.lane[i], a.lane[i + Width / 2]);
      }
      return ScalarLanes<Width / 2>::sum(half);
    }
  }

  template <class T>
  SHARDLIB_INLINE static void load(Vector& a, T const* from) {
    for (int i = 0; i < Width; i += per_access<T>) {
      auto const bits = *reinterpret_cast<Access<T> const*>(from + i);
      auto const values = bit_cast<Values<T>>(bits);
      for (int j = 0; j < per_access<T>; ++j) a.lane[i + j] = values.at[j];
    }
  }

  template <class T>
  SHARDLIB_INLINE static void store(T* to, Vector const& a) {
    for (int i = 0; i < Width; i += per_access<T>) {
      Values<T> values;
      for (int j = 0; j < per_access<T>; ++j) values.at[j] = T{a.lane[i + j]};
      bit_cast<Access<T>>(values).store(to + i);
    }
  }

 private:
  template <class T>
  static constexpr int per_access =
      Width * sizeof(T) < access_bytes ? Width : access_bytes / sizeof(T);
  template <class T>
  using Access = RawBytes<per_access<T> * sizeof(T)>;
  template <class T>
  struct Values {
    T at[per_access<T>];
  };
};

}  // namespace shardlib::detail
