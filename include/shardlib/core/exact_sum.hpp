#pragma once

#include <shardlib/core/config.hpp>

#include <cstdint>

namespace shardlib::detail {

/// A sum of non-negative floats with no rounding, so the order of the terms cannot matter.
///
/// Every float is an integer multiple of 2^-149. The bins are that integer's base-2^24 digits,
/// left uncarried, which has room for 2^39 terms. Sums merge by adding their bins, as an integer
/// all-reduce does.
struct ExactSum {
  static constexpr int digit_bits = 24;
  static constexpr int digit_count = 12;
  static constexpr int infinities = digit_count;
  static constexpr int nans = digit_count + 1;
  static constexpr int bin_count = digit_count + 2;

  std::int64_t bins[bin_count];
  /// The bits of the largest term, which order as the terms do, with NaN on top.
  std::int64_t largest;

  /// What one term adds to the bins `bin` and `bin + 1`.
  struct Term {
    int bin;
    std::int64_t low;
    std::int64_t high;

    [[nodiscard]] SHARDLIB_INLINE std::int64_t in_bin(int i) const {
      return i == bin ? low : i == bin + 1 ? high : 0;
    }
  };

  SHARDLIB_INLINE static Term split(float value) {
    std::uint32_t const bits = bit_cast<std::uint32_t>(value) & 0x7fffffffU;
    std::uint32_t const exponent = bits >> 23;
    std::uint32_t const fraction = bits & 0x7fffffU;
    if (exponent == 255) return {infinities, fraction == 0 ? 1 : 0, fraction == 0 ? 0 : 1};
    std::uint32_t const position = exponent == 0 ? 0 : exponent - 1;
    std::int64_t const significand = exponent == 0 ? fraction : fraction | 0x800000U;
    std::int64_t const shifted = significand << (position % digit_bits);
    return {static_cast<int>(position / digit_bits), shifted & 0xffffff, shifted >> digit_bits};
  }

  SHARDLIB_INLINE void add(float value) {
    Term const term = split(value);
    bins[term.bin] += term.low;
    bins[term.bin + 1] += term.high;
    largest = larger(largest, bit_cast<std::uint32_t>(value) & 0x7fffffffU);
  }

  SHARDLIB_INLINE static ExactSum of(float value) {
    ExactSum sum{};
    sum.add(value);
    return sum;
  }

  SHARDLIB_INLINE friend ExactSum operator+(ExactSum left, ExactSum const& right) {
    for (int i = 0; i < bin_count; ++i) left.bins[i] += right.bins[i];
    left.largest = larger(left.largest, right.largest);
    return left;
  }

  /// Infinite or NaN if a term was.
  [[nodiscard]] SHARDLIB_INLINE double value() const {
    if (bins[nans] != 0) return bit_cast<double>(std::uint64_t{0x7ff8} << 48);
    if (bins[infinities] != 0) return bit_cast<double>(std::uint64_t{0x7ff0} << 48);
    double sum = 0;
    for (int i = digit_count - 1; i >= 0; --i) sum = sum * 0x1p24 + static_cast<double>(bins[i]);
    return sum * 0x1p-149;
  }

 private:
  SHARDLIB_INLINE static std::int64_t larger(std::int64_t a, std::int64_t b) {
    return a > b ? a : b;
  }
};

}  // namespace shardlib::detail
