#pragma once

#include <shardlib/tensor/segment_sorter.hpp>

#include <algorithm>
#include <array>

namespace shardlib::detail {

/// Sorts words stably by the `bits` above their low 32, and returns the array that has the result.
inline std::uint64_t* sort_upper_halves(std::uint64_t* from, std::uint64_t* to, Index size,
                                        int bits) {
  constexpr int widest_digit = 11;
  constexpr Index least_for_radix = 128;
  if (size < least_for_radix) {
    std::sort(from, from + size);
    return from;
  }
  int const passes = ceil_div(bits, widest_digit);
  int const digit = ceil_div(bits, passes);
  std::uint64_t const mask = (1U << digit) - 1;
  std::array<Position, 1 << widest_digit> next{};
  for (int shift = 32; shift < 32 + bits; shift += digit) {
    std::fill_n(next.begin(), mask + 1, 0);
    for (Index i = 0; i < size; ++i) ++next[from[i] >> shift & mask];
    std::exclusive_scan(next.begin(), next.begin() + (1 << digit), next.begin(), Position{0});
    for (Index i = 0; i < size; ++i) to[next[from[i] >> shift & mask]++] = from[i];
    std::swap(from, to);
  }
  return from;
}

SHARDLIB_BODY void sort_segment(SegmentSort const& work, Index segment, std::uint64_t* spare) {
  Index const first = work.segments.starts[segment];
  Index const size = work.segments.starts[segment + 1] - first;
  std::uint64_t* const keys = work.keys + first;
  Position* const order = work.order + first;
  Position* const runs = work.runs + first;
  // Keys too wide to share a word with their position are hashes, which a few top bits tell apart.
  int const bits = work.bits[segment];
  int const dropped = bits <= 32 ? 0 : bits - std::min(key_bits(size) + 4, 32);
  for (Index i = 0; i < size; ++i)
    spare[i] = keys[i] >> dropped << 32 | static_cast<std::uint64_t>(first + i);
  std::uint64_t* const words = sort_upper_halves(spare, spare + size, size, bits - dropped);

  auto const key_of = [&](std::uint64_t word) { return work.keys[static_cast<Position>(word)]; };
  auto const precedes = [&](std::uint64_t a, std::uint64_t b) {
    return std::pair{key_of(a), a} < std::pair{key_of(b), b};
  };
  for (Index begin = 0, end = 0; dropped > 0 && begin < size; begin = end) {
    while (end < size && words[end] >> 32 == words[begin] >> 32) ++end;
    if (!std::is_sorted(words + begin, words + end, precedes))
      std::sort(words + begin, words + end, precedes);
  }
  for (Index i = 0; i < size; ++i) order[i] = static_cast<Position>(words[i]);
  for (Index i = 0; dropped > 0 && i < size; ++i) words[i] = key_of(words[i]);

  int const shift = dropped > 0 ? 0 : 32;
  Position run = 0;
  for (Index i = 0; i < size; ++i) {
    keys[i] = words[i] >> shift;
    run += i > 0 && words[i] >> shift != words[i - 1] >> shift ? 1 : 0;
    runs[i] = run;
  }
}

}  // namespace shardlib::detail
