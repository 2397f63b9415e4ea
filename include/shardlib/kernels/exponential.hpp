#pragma once

#include <shardlib/core/pack.hpp>

namespace shardlib::detail {

/// Turns what lies below -60 into -88, where the power of two below is 0. A NaN stays.
struct FlushFarBelow {
  template <class Words>
  SHARDLIB_INLINE static void edit(Words& bits) {
    Words const magnitude = bits & 0x7fffffffU;
    Words const is_far = ((0x42700000U - magnitude) & (magnitude - 0x7f800001U)) >> 31;
    bits ^= (bits ^ 0xc2b00000U) & (0U - is_far);
  }
};

/// Turns an integer in the low bits into two to that power.
struct MakePowerOfTwo {
  template <class Words>
  SHARDLIB_INLINE static void edit(Words& bits) {
    bits = (bits + 127U) << 23;
  }
};

/// e^x for x up to 0, to about two parts in 10^7, with the same bits for every width of pack. It is
/// 0 below -60, which keeps slow subnormal numbers out of what follows.
template <class Pack>
SHARDLIB_INLINE Pack exponential(Pack const& exponent) {
  constexpr float rounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  Pack const x = exponent.template with_bits<FlushFarBelow>();
  Pack const rounded = x * 1.44269504F + rounder;
  Pack const twos = rounded - rounder;
  Pack const r = x - twos * 0.693359375F + twos * 2.12194440e-4F;  // ln 2, in two parts
  Pack const tail = ((r * (1.F / 720) + 1.F / 120) * r + 1.F / 24) * r + 1.F / 6;
  return (((tail * r + 0.5F) * r + 1) * r + 1) * rounded.template with_bits<MakePowerOfTwo>();
}

}  // namespace shardlib::detail
