#pragma once

#include <shardlib/core/shape.hpp>
#include <shardlib/kernels/rows.hpp>

#include <cstdint>

// What the kernels of a split vocabulary share. Their matrices have a row for each token.

namespace shardlib::detail {

/// Ids of 32 or 64 bits. No vocabulary is so large that their sign would matter.
struct TokenIds {
  void const* data;
  bool are_wide;

  SHARDLIB_INLINE Index operator[](Index token) const {
    if (are_wide) return static_cast<std::int64_t const*>(data)[token];
    return static_cast<std::int32_t const*>(data)[token];
  }
};

/// The ids from 0 to `size`, and those of them that are this rank's.
struct HeldIds {
  Index size;
  Range held;

  [[nodiscard]] SHARDLIB_INLINE bool has(Index id) const { return id >= 0 && id < size; }
  [[nodiscard]] SHARDLIB_INLINE bool holds(Index id) const {
    return id >= held.begin && id < held.end;
  }
};

/// Cuts each row of a matrix into tiles of up to `width` columns. A thread or a lane group takes
/// one.
struct Tiles {
  Index columns;
  Index width;
  Index per_row = ceil_div(columns, width);

  [[nodiscard]] SHARDLIB_INLINE Index row_of(Index tile) const { return tile / per_row; }
  /// It is empty for a tile past the row's end.
  [[nodiscard]] SHARDLIB_INLINE Range columns_of(Index tile) const {
    Index const begin = tile % per_row * width;
    return {begin < columns ? begin : columns, begin + width < columns ? begin + width : columns};
  }
};

/// The width of the tiles that are reduced to one value. A CPU reads one twice, from its first
/// cache, and the values take under a hundredth of the matrix's memory.
inline constexpr Index reduced_tile = 8 * block_size;

/// The width of the tiles that are only written. A GPU needs many, to keep all its threads busy.
constexpr Index written_tile(bool on_gpu) { return (on_gpu ? 8 : 64) * block_size; }

SHARDLIB_INLINE FloatArray from_element(FloatArray array, Index first) {
  return {advance(array.data, first, array.dtype), array.dtype};
}

SHARDLIB_INLINE float not_a_number() { return bit_cast<float>(0x7fc00000U); }

struct FillRow {
  FloatArray to;
  float value;

  [[nodiscard]] SHARDLIB_INLINE bool is_16_bit() const { return to.is_16_bit(); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    Pack{value}.store(to, i);
  }
};

}  // namespace shardlib::detail
