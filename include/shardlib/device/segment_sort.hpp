#pragma once

#include <shardlib/device/ragged.hpp>

#include <cstdint>

// A GPU sorts all segments at once, by segment and then by key. These kernels go around that sort.

namespace shardlib::detail {

/// The bits of the keys from 0 to `largest`, and at least 1.
SHARDLIB_INLINE std::uint8_t key_bits(Index largest) {
  return static_cast<std::uint8_t>(
      first_where({1, 63}, [&](Index bits) { return largest >> bits == 0; }));
}

/// A stable sort of each segment's keys, which also numbers their runs. All is in the placement's
/// memory. A segment with 0 bits is left out: nothing of it is read or written.
struct SegmentSort {
  Ragged segments;
  /// For each segment, the number of low bits in which its keys differ. The others are zero.
  std::uint8_t const* bits;
  /// It is sorted in place.
  std::uint64_t* keys;
  /// Gets the position that each sorted key had.
  Position* order;
  /// Gets the number of distinct keys of its segment that are below each sorted key.
  Position* runs;
};

/// Writes the pairs for the first sort. If a segment's number fits above its keys, that is enough.
struct PairUpKeys {
  SegmentSort work;
  /// Where the segment's number goes, or -1 if it does not fit.
  int shift;
  std::uint64_t* keys;
  Position* order;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    Index const segment = work.segments.segment_of(i);
    bool const is_sorted = segment < work.segments.count && work.bits[segment] > 0;
    keys[i] = (is_sorted ? work.keys[i] : 0) |
              (shift < 0 ? 0 : static_cast<std::uint64_t>(segment) << shift);
    order[i] = static_cast<Position>(i);
  }
};

/// Writes the keys for the second sort.
struct KeyBySegment {
  Ragged segments;
  Position const* order;
  std::uint64_t* keys;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    keys[i] = static_cast<std::uint64_t>(segments.segment_of(order[i]));
  }
};

/// Fetches the keys in their order, and marks with a 1 each that starts a segment's later run.
struct MarkRuns {
  SegmentSort work;
  Position const* order;
  std::uint64_t* sorted;
  std::uint64_t* marks;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    Index const segment = work.segments.segment_of(i);
    marks[i] = 0;
    if (segment == work.segments.count || work.bits[segment] == 0) return;
    sorted[i] = work.keys[order[i]];
    if (i > work.segments.starts[segment] && sorted[i] != work.keys[order[i - 1]]) marks[i] = 1;
  }
};

/// Writes the results, once the marks have been summed.
struct NumberRuns {
  SegmentSort work;
  Position const* order;
  std::uint64_t const* sorted;
  std::uint64_t const* sums;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    Index const segment = work.segments.segment_of(i);
    if (segment == work.segments.count || work.bits[segment] == 0) return;
    work.keys[i] = sorted[i];
    work.order[i] = order[i];
    work.runs[i] = static_cast<Position>(sums[i] - sums[work.segments.starts[segment]]);
  }
};

}  // namespace shardlib::detail
