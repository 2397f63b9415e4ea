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
};

}  // namespace shardlib::detail
