#pragma once

#include <shardlib/core/shape.hpp>

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace shardlib::detail {

/// Counts small keys, and sorts values stably by them. It may overwrite all four of their arrays.
struct KeySort {
  /// The array that has the sorted values.
  using Result = std::int32_t const*;

  int size;
  /// The keys are from 0 up to this.
  int kinds;
  std::int32_t* keys;
  std::int32_t* spare_keys;
  std::int32_t* values;
  std::int32_t* spare_values;
  /// Gets how often each key occurs.
  std::int32_t* counts;
};

/// A counting sort into `spare_values`.
inline void sort_on_host(KeySort const& sort) {
  std::int32_t* const next = sort.counts;
  std::fill_n(next, sort.kinds, 0);
  for (int i = 0; i < sort.size; ++i) ++next[sort.keys[i]];
  std::exclusive_scan(next, next + sort.kinds, next, 0);
  for (int i = 0; i < sort.size; ++i) sort.spare_values[next[sort.keys[i]]++] = sort.values[i];
  std::adjacent_difference(next, next + sort.kinds, sort.counts);
}

/// A place among keys that are sorted together.
using Position = std::uint32_t;

/// For a GPU: sorts values stably by the low `bits` of their keys. It may overwrite all four
/// arrays, and returns the one that has the sorted values.
struct PairSort {
  using Result = Position const*;

  Index size;
  int bits;
  std::uint64_t* keys;
  std::uint64_t* spare_keys;
  Position* values;
  Position* spare_values;
};

/// For a GPU: an inclusive sum, in place.
struct PrefixSum {
  using Result = void;

  std::uint64_t* values;
  Index size;
};

}  // namespace shardlib::detail
