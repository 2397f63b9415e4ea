#pragma once

#include <shardlib/core/pack.hpp>

namespace shardlib::detail {

/// to = from * factor, between any two training dtypes or in place.
struct Convert {
  FloatArray from;
  FloatArray to;
  /// In the kernel's memory, so that the host need not know it. Null for a plain cast.
  float const* factor = nullptr;

  [[nodiscard]] SHARDLIB_INLINE bool is_aligned() const { return are_aligned(from.data, to.data); }

  template <class Pack>
  SHARDLIB_INLINE void apply(Index i) const {
    if (factor == nullptr) return Pack::load(from, i).store(to, i);
    // A factor of zero drops a contribution, even one that is NaN.
    (*factor == 0 ? Pack{0} : Pack::load(from, i) * *factor).store(to, i);
  }
};

}  // namespace shardlib::detail
