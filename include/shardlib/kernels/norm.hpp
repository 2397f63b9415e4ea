#pragma once

#include <shardlib/core/pack.hpp>

namespace shardlib::detail {

/// The terms of a squared L2 norm.
struct Squares {
  FloatArray values;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(values.data); }

  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE Pack term(Index i) const {
    Pack const value = Pack::load(values, i);
    return value * value;
  }

  /// Branches on the dtype once, so that a block's loads can all be in flight together.
  template <class Pack>
  [[nodiscard]] SHARDLIB_INLINE float block_sum(Index first) const {
    switch (values.dtype) {
      case DType::float32:
        return sum_block<Pack>(Squares{{values.data, DType::float32}}, first);
      case DType::bfloat16:
        return sum_block<Pack>(Squares{{values.data, DType::bfloat16}}, first);
      default:
        return sum_block<Pack>(Squares{{values.data, DType::float16}}, first);
    }
  }
};

}  // namespace shardlib::detail
