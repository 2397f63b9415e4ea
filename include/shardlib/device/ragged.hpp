#pragma once

#include <shardlib/core/view.hpp>
#include <shardlib/device/loops.hpp>

// Loops over segments whose lengths only the placement's memory holds, so that the host need not
// wait to learn them.

namespace shardlib::detail {

/// The first index of `range` at which `is_past(index)`, or its end. All later ones must be so too.
template <class Predicate>
SHARDLIB_INLINE Index first_where(Range range, Predicate const& is_past) {
  while (range.begin < range.end) {
    Index const middle = range.begin + (range.end - range.begin) / 2;
    if (is_past(middle)) {
      range.end = middle;
    } else {
      range.begin = middle + 1;
    }
  }
  return range.begin;
}

/// Segments that lie end to end, from position 0.
struct Ragged {
  /// In the placement's memory: each segment's first position, and then the end of the last. If it
  /// is null, each segment has one position.
  Index const* starts;
  Index count;
  /// What the host knows: no segment ends past this.
  Index size;

  [[nodiscard]] SHARDLIB_INLINE Range range(Index segment) const {
    return starts == nullptr ? Range{segment, segment + 1}
                             : Range{starts[segment], starts[segment + 1]};
  }

  /// It is `count` for a position past the last segment.
  [[nodiscard]] SHARDLIB_INLINE Index segment_of(Index position) const {
    if (starts == nullptr) return position;
    return first_where({0, count}, [&](Index segment) { return starts[segment + 1] > position; });
  }
};

template <class Function>
struct RaggedThread {
  Ragged segments;
  Function function;

  SHARDLIB_INLINE void operator()(Index position) const {
    Index const segment = segments.segment_of(position);
    if (segment == segments.count) return;
    auto const part = function.part(segment);
    if (part.length == 0) return;
    if (Index const i = position - segments.range(segment).begin; i < part.length)
      function(part, i);
  }
};

/// Queues `function(part, i)` for each segment's `part = function.part(segment)`, and each i below
/// `part.length`, which is at most the segment's. A CPU pays nothing for what a part leaves out.
template <class Stream, class Function>
void for_each_in(Stream const& stream, Ragged const& segments, Function const function) {
  if constexpr (Stream::Place::memory == Memory::device) {
    shardlib::for_each(stream, segments.size, RaggedThread<Function>{segments, function});
  } else {
    for (Index segment = 0; segment < segments.count; ++segment) {
      auto const part = function.part(segment);
      for (Index i = 0; i < part.length; ++i) function(part, i);
    }
  }
}

}  // namespace shardlib::detail
