#pragma once

#include <shardlib/core/pack.hpp>

#include <cstdint>

namespace shardlib::detail {

/// A matrix in memory, whose rows and columns lie any numbers of elements apart.
struct Plane {
  void* data;
  DType dtype;
  Index row_stride;
  Index column_stride;

  [[nodiscard]] SHARDLIB_INLINE void* at(Index row, Index column) const {
    return advance(data, row * row_stride + column * column_stride, dtype);
  }
};

/// Copies a matrix, and so cuts, pads, transposes or converts it. Every copy of a box is some of
/// these. As a kernel it takes equal dtypes or training dtypes, and a thread copies an element.
struct PlaneCopy {
  Plane to;
  Plane from;
  Index rows;
  Index columns;

  SHARDLIB_INLINE void operator()(Index element) const {
    Index const row = element / columns;
    void* const out = to.at(row, element - row * columns);
    void* const in = from.at(row, element - row * columns);
    if (to.dtype != from.dtype)
      return ScalarPack::load(FloatArray{in, from.dtype}, 0).store(FloatArray{out, to.dtype}, 0);
    std::size_t const bytes = size_of(to.dtype);
    if (bytes == 1) copy_word<std::uint8_t>(out, in);
    if (bytes == 2) copy_word<std::uint16_t>(out, in);
    if (bytes == 4) copy_word<std::uint32_t>(out, in);
    if (bytes == 8) copy_word<std::uint64_t>(out, in);
  }

  template <class Word>
  SHARDLIB_INLINE static void copy_word(void* out, void const* in) {
    __builtin_memcpy(__builtin_assume_aligned(out, sizeof(Word)),
                     __builtin_assume_aligned(in, sizeof(Word)), sizeof(Word));
  }
};

}  // namespace shardlib::detail
