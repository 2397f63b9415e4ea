#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/core/random.hpp>
#include <shardlib/parallel/layout.hpp>

#include <algorithm>
#include <cstdint>

namespace shardlib {

/// Random values for this rank's part of an activation. Each is the one that `key` has at the
/// element's position in the whole, so a mask is the same under every layout, at every degree.
///
/// Fork the key by step, micro-batch and use, and never by rank. Nothing here communicates, and a
/// kernel may hold a copy.
class ActivationKey {
 public:
  /// For an activation that this rank holds all of.
  explicit ActivationKey(RandomKey const& key) : key_{key} {}

  /// For an activation of the whole `shape`. The addends of a partial one share their values.
  /// `grains` is as for its `Redistributor`.
  template <class Place>
  ActivationKey(Group<Place> const& group, RandomKey const& key, Shape const& shape,
                ActivationLayout layout, int grains = 0)
      : key_{key} {
    Box const held = layout.box(shape, group.rank(), group.size(), grains);
    if (layout.kind != ActivationLayout::Kind::split) return;
    Index const begin = held.offsets[layout.dim];
    *this = {key, shape, layout.dim, {begin, begin + held.sizes[layout.dim]}};
  }

  /// For any run of one dimension, such as one grain's attention heads.
  /// @throws ShapeError unless the shape has that run.
  ActivationKey(RandomKey const& key, Shape const& shape, int dim, Range held) : key_{key} {
    if (dim < 0 || dim >= shape.ndim() || held.begin < 0 || held.size() < 0 ||
        held.end > shape[dim]) {
      throw ShapeError("the shape ", shape, " has no run ", held, " on dimension ", dim,
                       ". Give the shape of the whole activation.");
    }
    detail::Cut const cut{shape, dim};
    start_ = held.begin * cut.inner;
    run_ = std::max<Index>(held.size() * cut.inner, 1);
    gap_ = cut.has_runs() ? 0 : cut.extent * cut.inner - run_;
  }

  /// The row-major position, in the whole, of an element of this rank's dense array.
  [[nodiscard]] SHARDLIB_INLINE Index global_index(Index local) const {
    return start_ + local + (gap_ == 0 ? 0 : local / run_ * gap_);
  }

  /// As `RandomKey`'s, for an element of this rank's dense array.
  /// @{
  [[nodiscard]] SHARDLIB_INLINE std::uint64_t bits(Index local) const {
    return key_.bits(global_index(local));
  }
  [[nodiscard]] SHARDLIB_INLINE float uniform(Index local) const {
    return key_.uniform(global_index(local));
  }
  [[nodiscard]] SHARDLIB_INLINE float normal(Index local) const {
    return key_.normal(global_index(local));
  }
  /// @}

 private:
  RandomKey key_;
  Index start_ = 0;
  /// This many of the rank's elements follow each other in the whole, and then `gap_` of others'.
  Index run_ = 1;
  Index gap_ = 0;
};

}  // namespace shardlib
