#pragma once

#include <shardlib/core/pack.hpp>

// Sums of rows that an index picks. Pooling, its transpose and a sparse gradient are all such sums.

namespace shardlib::detail {

/// Up to one block of a row, on the stack.
struct alignas(64) RowBlock {
  float values[block_size];
};

SHARDLIB_INLINE int block_length(Index first, Index width) {
  return static_cast<int>(width - first < block_size ? width - first : block_size);
}

SHARDLIB_INLINE bool are_rows_aligned(FloatArray array, Index pitch) {
  return are_aligned(array.data) && bytes_of(pitch, array.dtype) % access_bytes == 0;
}

/// Asks for memory that is needed soon, into the second-level cache, which keeps more misses in
/// flight than the first. A GPU has other threads to run instead.
SHARDLIB_INLINE void prefetch([[maybe_unused]] FloatArray array, [[maybe_unused]] Index first,
                              [[maybe_unused]] Index count) {
#ifndef __CUDA_ARCH__
  auto const* const start = static_cast<char const*>(advance(array.data, first, array.dtype));
  std::size_t const bytes = bytes_of(count, array.dtype);
  for (std::size_t at = 0; at < bytes; at += 64) __builtin_prefetch(start + at, 0, 2);
#endif
}

/// Segment s is the sum, over k from starts[s] up to starts[s + 1] and in that order, of
/// weights[k] times row ids[k] of the source.
struct RowSums {
  FloatArray source;
  Index width;
  /// From one row of the source to the next.
  Index pitch;
  Index const* starts;
  Index const* ids;
  /// Null for ones.
  float const* weights;
  Index id_count;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_rows_aligned(source, pitch); }

  /// Writes a segment's columns from `first` on, up to a block of them.
  template <class Pack>
  SHARDLIB_INLINE void sum(Index segment, Index first, float* out) const {
    int const count = block_length(first, width);
    if constexpr (Pack::width >= 8) {
      if (count == block_size)
        return sum_packs<Pack, block_size / Pack::width>(segment, first, out);
    }
    int i = 0;
    if constexpr (Pack::width > 1) {
      for (; i + Pack::width <= count; i += Pack::width)
        sum_packs<Pack, 1>(segment, first + i, out + i);
    }
    for (; i < count; ++i) sum_packs<ScalarPack, 1>(segment, first + i, out + i);
  }

 private:
  /// Rows that are in flight from memory (`bench/run embedding`).
  static constexpr Index lookahead = 24;

  template <class Pack, int Count>
  SHARDLIB_INLINE void sum_packs(Index segment, Index first, float* out) const {
    if (source.dtype == DType::float32)
      return sum_as<Pack, Count, DType::float32>(segment, first, out);
    if (source.dtype == DType::bfloat16)
      return sum_as<Pack, Count, DType::bfloat16>(segment, first, out);
    sum_as<Pack, Count, DType::float16>(segment, first, out);
  }

  template <class Pack, int Count, DType Type>
  SHARDLIB_INLINE void sum_as(Index segment, Index first, float* out) const {
    Pack sums[Count];
    SHARDLIB_UNROLL
    for (int j = 0; j < Count; ++j) sums[j] = Pack{0};
    for (Index k = starts[segment], end = starts[segment + 1]; k < end; ++k) {
      if (k + lookahead < id_count) {
        prefetch({source.data, Type}, ids[k + lookahead] * pitch + first, Count * Pack::width);
      }
      Index const at = ids[k] * pitch + first;
      Pack const weight{weights == nullptr ? 1 : weights[k]};
      SHARDLIB_UNROLL
      for (int j = 0; j < Count; ++j) {
        sums[j] = sums[j] + Pack::template load<Type>(source.data, at + j * Pack::width) * weight;
      }
    }
    SHARDLIB_UNROLL
    for (int j = 0; j < Count; ++j) sums[j].store(out, j * Pack::width);
  }
};

/// Writes each segment's sum as a row of `out`.
struct WriteRowSums {
  RowSums sums;
  float* out;
  Index pitch;
  /// The row of each segment. Null for its own number.
  Index const* places = nullptr;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return sums.is_aligned() && are_rows_aligned({out}, pitch);
  }

  template <class Pack>
  SHARDLIB_INLINE void row(Index segment) const {
    float* const to = out + (places == nullptr ? segment : places[segment]) * pitch;
    for (Index first = 0; first < sums.width; first += block_size) {
      sums.template sum<Pack>(segment, first, to + first);
    }
  }
};

}  // namespace shardlib::detail
