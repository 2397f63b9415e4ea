#pragma once

#include <shardlib/core/box.hpp>
#include <shardlib/parallel/grains.hpp>

#include <cstdint>

namespace shardlib {

/// How an activation lies on the ranks of one axis. The namespace `layout` has its values.
struct ActivationLayout {
  /// See `layout::replicated`, `layout::split` and `layout::partial`.
  enum class Kind : std::uint8_t { replicated, split, partial };

  /// There is no default, so a layout that is left out of some options does not compile.
  constexpr explicit ActivationLayout(Kind how, int split_dim = 0) : kind{how}, dim{split_dim} {}

  /// What one of `ranks` holds of an activation of that shape, as a dense row-major array. With
  /// `grains`, a share is made of whole grains.
  /// @throws ShapeError if the shape lacks the dimension that is split.
  [[nodiscard]] Box box(Shape const& shape, int rank, int ranks, int grains = 0) const {
    Box held = Box::whole(shape);
    if (kind != Kind::split) return held;
    if (dim < 0 || dim >= shape.ndim()) {
      throw ShapeError("cannot split an activation of the shape ", shape, " on dimension ", dim,
                       ". Count its dimensions from 0, the outermost.");
    }
    Range const share = HeldGrains{grains, rank, ranks}.share(shape[dim]);
    held.offsets[dim] = share.begin;
    held.sizes[dim] = share.size();
    return held;
  }

  /// Splits on different dimensions differ.
  friend bool operator==(ActivationLayout const&, ActivationLayout const&) = default;

  Kind kind;  ///< Which of the three it is.
  int dim;    ///< The dimension that is split, counted from the outermost, or else 0.
};

/// The layouts of activations.
namespace layout {

/// Every rank holds all of it.
inline constexpr ActivationLayout replicated{ActivationLayout::Kind::replicated};

/// Every rank holds an addend for each of its grains, which has the whole shape.
inline constexpr ActivationLayout partial{ActivationLayout::Kind::partial};

/// Each rank holds an `even_share` of one dimension, or of its grains. It may be empty.
[[nodiscard]] constexpr ActivationLayout split(int dim) {
  return ActivationLayout{ActivationLayout::Kind::split, dim};
}

}  // namespace layout

namespace detail {

/// A row-major array as [outer, extent, inner], where `extent` is the dimension that is split.
struct Cut {
  Index outer = 1;
  Index extent = 1;
  Index inner = 1;
  int grains = 0;

  Cut() = default;
  Cut(Shape const& shape, int dim, int grain_count = 0) : extent{shape[dim]}, grains{grain_count} {
    for (int before = 0; before < dim; ++before) outer *= shape[before];
    for (int after = dim + 1; after < shape.ndim(); ++after) inner *= shape[after];
  }

  [[nodiscard]] Index count(int rank, int ranks) const {
    return outer * HeldGrains{grains, rank, ranks}.share(extent).size() * inner;
  }
  /// Where a rank's first element lies in the whole.
  [[nodiscard]] Index start(int rank, int ranks) const {
    return HeldGrains{grains, rank, ranks}.share(extent).begin * inner;
  }
  /// Whether each share is one run of the whole.
  [[nodiscard]] bool has_runs() const { return outer == 1; }
  [[nodiscard]] bool has_equal_runs(int ranks) const {
    return has_runs() && count(0, ranks) * ranks == extent * inner;
  }
};

}  // namespace detail
}  // namespace shardlib
