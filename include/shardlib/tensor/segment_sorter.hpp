#pragma once

#include <shardlib/device/segment_sort.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <limits>
#include <numeric>

namespace shardlib::detail {

/// The most keys that are sorted at once.
inline constexpr Index most_sorted = std::numeric_limits<Position>::max();

/// Sorts one segment of `work` on the host. `spare` has two words for each of its keys.
void sort_segment(SegmentSort const& work, Index segment, std::uint64_t* spare);

/// Sorts and scans, and their memory. The host waits only while that grows.
template <class Place>
class SegmentSorter {
 public:
  /// Makes room for a sort, whose keys the caller then writes. The last one's results are lost.
  SegmentSort prepare(Group<Place> const& group, Ragged const& segments, std::uint8_t const* bits,
                      StreamRef<Place> stream) {
    return {segments, bits, keys_.reserve(group, segments.size, stream),
            order_.reserve(group, segments.size, stream),
            runs_.reserve(group, segments.size, stream)};
  }

  /// Queues what `prepare` returned. No segment has more than `most_bits`.
  void sort(Group<Place> const& group, SegmentSort const& work, [[maybe_unused]] int most_bits,
            StreamRef<Place> stream) {
    if constexpr (on_gpu) {
      if (work.segments.size > 0) sort_all(group, work, most_bits, stream);
    } else {
      for (Index segment = 0; segment < work.segments.count; ++segment) {
        if (work.bits[segment] == 0) continue;
        Index const size = work.segments.starts[segment + 1] - work.segments.starts[segment];
        sort_segment(work, segment, spare_keys_.reserve(group, 2 * size, stream));
      }
    }
  }

  /// Queues the replacement of each value by the sum of those up to and including it, modulo 2^64.
  void inclusive_sum([[maybe_unused]] Group<Place> const& group, std::uint64_t* values, Index count,
                     [[maybe_unused]] StreamRef<Place> stream) {
    if constexpr (on_gpu) {
      if (count > 0) run(group, PrefixSum{values, count}, stream);
    } else {
      std::inclusive_scan(values, values + count, values);
    }
  }

  [[nodiscard]] std::size_t bytes() const {
    return keys_.bytes() + order_.bytes() + runs_.bytes() + spare_keys_.bytes() +
           spare_order_.bytes() + library_scratch_.bytes();
  }

 private:
  static constexpr bool on_gpu = Place::memory == Memory::device;

  template <class Work>
  auto run(Group<Place> const& group, Work const& work, StreamRef<Place> stream) {
    std::size_t const size = Loops<Place>::scratch_bytes(work);
    std::byte* const scratch = library_scratch_.reserve(group, static_cast<Index>(size), stream);
    return Loops<Place>::run(stream, work, {scratch, size});
  }

  /// CUB's segmented sorts give a segment one block of threads, or make the host wait.
  void sort_all(Group<Place> const& group, SegmentSort const& work, int most_bits,
                StreamRef<Place> stream) {
    Index const size = work.segments.size;
    std::uint64_t* const keys = spare_keys_.reserve(group, 2 * size, stream);
    Position* const order = spare_order_.reserve(group, 2 * size, stream);
    int const segment_bits = key_bits(work.segments.count);
    bool const fits = most_bits + segment_bits <= 64;
    shardlib::for_each(stream, size, PairUpKeys{work, fits ? most_bits : -1, keys, order});
    PairSort pairs{size,        most_bits + (fits ? segment_bits : 0), keys, keys + size, order,
                   order + size};
    Position const* sorted = run(group, pairs, stream);
    if (!fits) {
      if (sorted != pairs.values) std::swap(pairs.values, pairs.spare_values);
      pairs.bits = segment_bits;
      shardlib::for_each(stream, size, KeyBySegment{work.segments, sorted, keys});
      sorted = run(group, pairs, stream);
    }
    shardlib::for_each(stream, size, MarkRuns{work, sorted, keys, keys + size});
    inclusive_sum(group, keys + size, size, stream);
    shardlib::for_each(stream, size, NumberRuns{work, sorted, keys, keys + size});
  }

  Scratch<std::uint64_t, Place> keys_;
  Scratch<Position, Place> order_;
  Scratch<Position, Place> runs_;
  Scratch<std::uint64_t, Place> spare_keys_;
  Scratch<Position, Place> spare_order_;
  Scratch<std::byte, Place> library_scratch_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/segment_sorter.ipp>
#endif
