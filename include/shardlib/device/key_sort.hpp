#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace shardlib::detail {

/// Counts small keys, and sorts values stably by them. It may overwrite all four of their arrays.
struct KeySort {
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

}  // namespace shardlib::detail
