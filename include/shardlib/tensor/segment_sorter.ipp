#pragma once

#include <shardlib/tensor/segment_sorter.hpp>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace shardlib::detail {

/// Sorts the words `word_of(i)` stably by the `bits` above their low 32, in `Passes` digits.
/// `spare` has room for twice as many, and the result is the half that has them.
template <int Passes, class WordOf>
std::uint64_t* radix_sort_words(WordOf const& word_of, Index size, int bits, std::uint64_t* spare) {
  int const digit = ceil_div(bits, Passes);
  std::uint64_t const mask = (1U << digit) - 1;
  std::array<std::array<Position, 1 << 11>, Passes> counts;
  for (auto& each : counts) std::fill_n(each.begin(), mask + 1, 0);
  std::uint64_t* from = spare;
  std::uint64_t* to = spare + size;
  for (Index i = 0; i < size; ++i) {
    std::uint64_t const word = from[i] = word_of(i);
    for (int pass = 0; pass < Passes; ++pass) ++counts[pass][word >> (32 + pass * digit) & mask];
  }
  for (int shift = 32; auto& next : counts) {
    std::exclusive_scan(next.begin(), next.begin() + (1 << digit), next.begin(), Position{0});
    for (Index i = 0; i < size; ++i) to[next[from[i] >> shift & mask]++] = from[i];
    std::swap(from, to);
    shift += digit;
  }
  return from;
}

template <class WordOf>
std::uint64_t* sort_words(WordOf const& word_of, Index size, int bits, std::uint64_t* spare) {
  constexpr Index least_for_radix = 128;
  if (size < least_for_radix) {
    for (Index i = 0; i < size; ++i) spare[i] = word_of(i);
    std::sort(spare, spare + size);
    return spare;
  }
  return bits <= 11   ? radix_sort_words<1>(word_of, size, bits, spare)
         : bits <= 22 ? radix_sort_words<2>(word_of, size, bits, spare)
                      : radix_sort_words<3>(word_of, size, bits, spare);
}

/// Finishes the sort of words that are in order by their upper halves, by their whole keys.
inline void break_ties(std::span<std::uint64_t> words, std::uint64_t const* keys) {
  auto const precedes = [&](std::uint64_t a, std::uint64_t b) {
    return std::pair{keys[static_cast<Position>(a)], a} <
           std::pair{keys[static_cast<Position>(b)], b};
  };
  for (auto begin = words.begin(), end = begin; begin != words.end(); begin = end) {
    while (end != words.end() && *end >> 32 == *begin >> 32) ++end;
    if (!std::is_sorted(begin, end, precedes)) std::sort(begin, end, precedes);
  }
}

SHARDLIB_BODY void sort_segment(SegmentSort const& work, Index segment, std::uint64_t* spare) {
  auto const [first, end] = work.segments.range(segment);
  Index const size = end - first;
  std::uint64_t* const keys = work.keys + first;
  Position* const order = work.order + first;
  Position* const runs = work.runs + first;
  // Keys too wide to share a word with their position are hashes, which a few top bits tell apart.
  int const bits = work.bits[segment];
  int const dropped = bits <= 32 ? 0 : bits - std::min(key_bits(size) + 4, 32);
  auto const word_of = [keys, dropped, origin = first](Index i) {
    return keys[i] >> dropped << 32 | static_cast<std::uint64_t>(origin + i);
  };
  std::uint64_t* const words = sort_words(word_of, size, bits - dropped, spare);
  std::uint64_t* const whole_keys = words == spare ? spare + size : spare;
  if (dropped > 0) {
    break_ties({words, words + size}, work.keys);
    for (Index i = 0; i < size; ++i) whole_keys[i] = work.keys[static_cast<Position>(words[i])];
  }

  std::uint64_t last = 0;
  Position run = 0;
  for (Index i = 0; i < size; ++i) {
    std::uint64_t const key = dropped > 0 ? whole_keys[i] : words[i] >> 32;
    run += static_cast<Position>(std::exchange(last, key) != key && i > 0);
    order[i] = static_cast<Position>(words[i]);
    keys[i] = key;
    runs[i] = run;
  }
}

}  // namespace shardlib::detail
