#pragma once

#include <shardlib/core/lane_group.hpp>

// Sums of rows that an index picks. Pooling, its transpose and a sparse gradient are all such sums.

namespace shardlib::detail {

SHARDLIB_INLINE bool are_rows_aligned(FloatArray array, Index pitch) {
  return are_aligned(array.data) && bytes_of(pitch, array.dtype) % access_bytes == 0;
}

inline constexpr Index cache_line_bytes = 64;

/// A CPU's caches, as `__builtin_prefetch` numbers them. The second keeps more misses in flight.
enum class CacheLevel : std::uint8_t { second = 2, first = 3 };

/// Asks for memory that is needed soon. A GPU has other threads to run instead.
template <CacheLevel Level>
SHARDLIB_INLINE void prefetch([[maybe_unused]] void const* data, [[maybe_unused]] Index bytes) {
#ifndef __CUDA_ARCH__
  SHARDLIB_UNROLL
  for (Index at = 0; at < bytes; at += cache_line_bytes)
    __builtin_prefetch(static_cast<char const*>(data) + at, 0, static_cast<int>(Level));
#endif
}

SHARDLIB_INLINE void prefetch(FloatArray array, Index first, Index count) {
  prefetch<CacheLevel::second>(advance(array.data, first, array.dtype),
                               static_cast<Index>(bytes_of(count, array.dtype)));
}

}  // namespace shardlib::detail

namespace shardlib {

/// Fills up a list of rows whose true length the host does not know. Kernels pass over it.
inline constexpr Index no_row = -1;

/// Sums of a matrix's rows that have yet to be taken. Segment s is the sum of `weights[k]` times
/// row `ids[k]`, for k from `starts[s]` up to `starts[s + 1]` and in that order. It borrows all its
/// arrays, which are in the placement's memory.
struct RowSums {
  void const* source;    ///< The matrix's first element.
  DType dtype;           ///< float32, bfloat16 or float16.
  Index width;           ///< Elements in a row.
  Index pitch;           ///< Elements from the start of one row to that of the next.
  Index const* starts;   ///< One for each segment and then the end, or null if all have `length`.
  Index const* ids;      ///< The matrix's rows, segment by segment, or null for 0, 1, 2 and so on.
  float const* weights;  ///< One for each id, or null for ones.
  Index id_count;        ///< The length of `ids`, past which nothing is prefetched.
  Index length = 1;      ///< The ids of each segment, if there are no `starts`.

  /// For kernels: where a segment's ids start, and those of the one before it end.
  [[nodiscard]] SHARDLIB_INLINE Index start(Index segment) const {
    return starts == nullptr ? segment * length : starts[segment];
  }
  /// For kernels: the row of term k.
  [[nodiscard]] SHARDLIB_INLINE Index id(Index k) const { return ids == nullptr ? k : ids[k]; }
  /// For kernels: the weight of term k.
  [[nodiscard]] SHARDLIB_INLINE float weight(Index k) const {
    return weights == nullptr ? 1 : weights[k];
  }

  /// For kernels: whether the rows may be read with aligned loads.
  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return detail::are_rows_aligned({const_cast<void*>(source), dtype}, pitch);
  }

  /// For kernels: writes up to 64 of a segment's columns to `out`, from column `first` on.
  template <class Pack>
  SHARDLIB_INLINE void sum(Index segment, Index first, float* out) const {
    int const count = detail::block_length(first, width);
    if constexpr (Pack::width >= 8) {
      if (count == detail::block_size)
        return sum_packs<Pack, detail::block_size / Pack::width>(segment, first, out);
    }
    int i = 0;
    if constexpr (Pack::width > 1) {
      for (; i + Pack::width <= count; i += Pack::width)
        sum_packs<Pack, 1>(segment, first + i, out + i);
    }
    for (; i < count; ++i) sum_packs<detail::ScalarPack, 1>(segment, first + i, out + i);
  }

 private:
  /// How many rows ahead it prefetches. `bench/run embedding` chose the number.
  static constexpr Index lookahead = 24;

  template <class Pack, int Count>
  SHARDLIB_INLINE void sum_packs(Index segment, Index first, float* out) const {
    if (dtype == DType::float32) return sum_as<Pack, Count, DType::float32>(segment, first, out);
    if (dtype == DType::bfloat16) return sum_as<Pack, Count, DType::bfloat16>(segment, first, out);
    sum_as<Pack, Count, DType::float16>(segment, first, out);
  }

  template <class Pack, int Count, DType Type>
  SHARDLIB_INLINE void sum_as(Index segment, Index first, float* out) const {
    Pack sums[Count];
    SHARDLIB_UNROLL
    for (int j = 0; j < Count; ++j) sums[j] = Pack{0};
    for (Index k = start(segment), end = start(segment + 1); k < end; ++k) {
      if (k + lookahead < id_count) {
        detail::prefetch({const_cast<void*>(source), Type}, id(k + lookahead) * pitch + first,
                         Count * Pack::width);
      }
      Index const at = id(k) * pitch + first;
      Pack const factor{weight(k)};
      SHARDLIB_UNROLL
      for (int j = 0; j < Count; ++j) {
        sums[j] = sums[j] + Pack::template load<Type>(source, at + j * Pack::width) * factor;
      }
    }
    SHARDLIB_UNROLL
    for (int j = 0; j < Count; ++j) sums[j].store(out, j * Pack::width);
  }
};

}  // namespace shardlib

namespace shardlib::detail {

/// One block of a segment's sum, as terms. A CPU sums all of it at once.
template <class Pack>
struct SegmentBlock : RowBlock {
  SHARDLIB_INLINE SegmentBlock(RowSums const& sums, Index segment, Index first) {
    sums.sum<Pack>(segment, first, values);
  }
};

/// On a GPU, each lane sums the columns that it asks for.
template <class Pack>
  requires is_gpu_pack<Pack>
struct SegmentBlock<Pack> {
  RowSums const& sums;
  Index segment;
  Index first;

  template <class Part>
  [[nodiscard]] SHARDLIB_INLINE Part term(Index j) const {
    if constexpr (Part::width == 1) {
      return sum_as<Part>(sums.dtype, first + j);
    } else {
      // Only with a constant dtype can a load start before the last has been widened.
      if (sums.dtype == DType::float32) return sum_as<Part>(DType::float32, first + j);
      if (sums.dtype == DType::bfloat16) return sum_as<Part>(DType::bfloat16, first + j);
      return sum_as<Part>(DType::float16, first + j);
    }
  }

 private:
  /// The rows that a lane has in flight. A frequent id has thousands, which it must add in order.
  static constexpr int ahead = 4;

  template <class Part>
  [[nodiscard]] SHARDLIB_INLINE Part sum_as(DType dtype, Index column) const {
    FloatArray const source{advance(const_cast<void*>(sums.source), column, dtype), dtype};
    Index k = sums.start(segment);
    Index const end = sums.start(segment + 1);
    Part sum{0};
    SHARDLIB_NO_UNROLL
    for (; k + ahead <= end; k += ahead) {
      Part rows[ahead];
      SHARDLIB_UNROLL
      for (int i = 0; i < ahead; ++i) rows[i] = Part::load(source, sums.id(k + i) * sums.pitch);
      SHARDLIB_UNROLL
      for (int i = 0; i < ahead; ++i) sum = sum + rows[i] * sums.weight(k + i);
    }
    SHARDLIB_NO_UNROLL
    for (; k < end; ++k) sum = sum + Part::load(source, sums.id(k) * sums.pitch) * sums.weight(k);
    return sum;
  }
};

/// A segment's whole sum, in a CPU's registers.
template <class Pack, int Count>
struct HeldRow {
  static constexpr Index width = Count * Pack::width;

  Pack packs[Count];

  /// Rows that `AreFar` come from memory, and others are probably in a cache.
  template <DType Type = DType::float32, bool AreFar = false>
  SHARDLIB_INLINE void sum(RowSums const& sums, Index segment) {
    constexpr Index row_bytes = width * Index{sizeof(TypeOf<Type>)};
    // `bench/run embedding` chose how many lines ahead each cache is filled.
    constexpr Index near = 64 * cache_line_bytes / row_bytes;
    constexpr Index far = 3 * near;
    auto const row = [&](Index k) SHARDLIB_INLINE_LAMBDA {
      return static_cast<TypeOf<Type> const*>(sums.source) + sums.id(k) * sums.pitch;
    };
    SHARDLIB_UNROLL
    for (Pack& pack : packs) pack = Pack{0};
    for (Index k = sums.start(segment), end = sums.start(segment + 1); k < end; ++k) {
      if (AreFar && k + far < sums.id_count) prefetch<CacheLevel::second>(row(k + far), row_bytes);
      if (k + near < sums.id_count) prefetch<CacheLevel::first>(row(k + near), row_bytes);
      auto const* const values = row(k);
      Pack const factor{sums.weight(k)};
      SHARDLIB_UNROLL
      for (int j = 0; j < Count; ++j)
        packs[j] = packs[j] + Pack::load(values, j * Pack::width) * factor;
    }
  }

  /// The sum of its blocks' `sum_block`s.
  [[nodiscard]] SHARDLIB_INLINE float total() const {
    float sum = 0;
    SHARDLIB_UNROLL
    for (int first = 0; first < Count; first += block_packs)
      sum = ieee::add(sum, fold<1>(first).sum());
    return sum;
  }

 private:
  static constexpr int block_packs = width < block_size ? Count : block_size / Pack::width;

  template <int Stride>
  [[nodiscard]] SHARDLIB_INLINE Pack fold(int first) const {
    if constexpr (Stride == block_packs) {
      return packs[first];
    } else {
      return fold<2 * Stride>(first) + fold<2 * Stride>(first + Stride);
    }
  }
};

/// Writes each segment's sum as a row of `out`.
struct WriteRowSums {
  RowSums sums;
  float* out;
  Index pitch;
  /// The row of `out` for each segment. If it is null, segment s goes to row s.
  Index const* places = nullptr;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const {
    return sums.is_aligned() && are_rows_aligned({out}, pitch);
  }
  [[nodiscard]] Index row_width() const { return sums.width; }

  template <class Pack>
  SHARDLIB_INLINE void row(Index segment) const {
    Index const place = places == nullptr ? segment : places[segment];
    if (place == no_row) return;
    float* const to = out + place * pitch;
    if constexpr (is_gpu_pack<Pack>) {
      apply_to<Pack>({0, sums.width}, StoreTerms<SegmentBlock<Pack>>{{sums, segment, 0}, 0, to});
    } else {
      for (Index first = 0; first < sums.width; first += block_size)
        sums.template sum<Pack>(segment, first, to + first);
    }
  }

  [[nodiscard]] bool may_hold_rows() const { return places == nullptr; }

  template <class Pack, int Count>
  SHARDLIB_INLINE void held_rows(Range segments) const {
    for (Index segment = segments.begin; segment < segments.end; ++segment) {
      HeldRow<Pack, Count> row;
      if (sums.dtype == DType::float32) {
        row.template sum<DType::float32, true>(sums, segment);
      } else if (sums.dtype == DType::bfloat16) {
        row.template sum<DType::bfloat16, true>(sums, segment);
      } else {
        row.template sum<DType::float16, true>(sums, segment);
      }
      SHARDLIB_UNROLL
      for (int j = 0; j < Count; ++j) row.packs[j].store(out + segment * pitch, j * Pack::width);
    }
  }
};

}  // namespace shardlib::detail
