#pragma once

#include <shardlib/core/error.hpp>

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string>

namespace shardlib {

/// The extents of a row-major tensor, or a position in one. `{}` is a scalar.
class Shape {
 public:
  /// The extents are held inline, so a shape never allocates.
  static constexpr int max_dimensions = 8;
  /// Small enough that the size in bytes of any dtype fits in an `Index`.
  static constexpr Index max_elements = Index{1} << 59;

  Shape() = default;
  /// @throws ShapeError for a negative extent or too many dimensions.
  Shape(std::initializer_list<Index> extents) : Shape{std::span{extents.begin(), extents.size()}} {}

  /// @throws ShapeError for a negative extent or too many dimensions.
  explicit Shape(std::span<Index const> extents) {
    if (extents.size() > max_dimensions) {
      throw ShapeError("a shape of ", extents.size(), " dimensions is past the limit of ",
                       max_dimensions, ". Merge some of them.");
    }
    for (Index const extent : extents) {
      if (extent < 0) {
        throw ShapeError("the shape [", detail::join(extents), "] has a negative extent.");
      }
      extents_[ndim_++] = extent;
    }
  }

  /// All zeros: the origin of a tensor of `ndim` dimensions.
  /// @throws ShapeError unless that is from 0 to `max_dimensions`.
  static Shape origin(int ndim) {
    if (ndim < 0 || ndim > max_dimensions) {
      throw ShapeError("a shape cannot have ", ndim, " dimensions. Use 0 to ", max_dimensions, '.');
    }
    Shape shape;
    shape.ndim_ = ndim;
    return shape;
  }

  /// The number of dimensions, which is zero for a scalar.
  [[nodiscard]] SHARDLIB_HOST_DEVICE int ndim() const { return ndim_; }
  /// @{
  /// Unchecked: `dim` is from 0 to `ndim() - 1`, and never counts from the end.
  SHARDLIB_HOST_DEVICE Index operator[](int dim) const { return extents_[dim]; }
  SHARDLIB_HOST_DEVICE Index& operator[](int dim) { return extents_[dim]; }
  /// @}
  /// @{
  /// The extents, outermost first. They point into this object.
  [[nodiscard]] Index const* begin() const { return extents_; }
  [[nodiscard]] Index const* end() const { return extents_ + ndim_; }
  /// @}

  /// The product of the extents, which is 1 for a scalar.
  /// @throws ShapeError past `max_elements`.
  [[nodiscard]] Index numel() const {
    if (std::find(begin(), end(), 0) != end()) return 0;
    Index product = 1;
    for (Index const extent : *this) {
      if (extent > max_elements / product) {
        throw ShapeError("the shape ", *this, " overflows: it has more than 2^59 elements.");
      }
      product *= extent;
    }
    return product;
  }

  /// Shapes with different numbers of dimensions are never equal.
  friend bool operator==(Shape const&, Shape const&) = default;
  /// Such as "[10, 20]".
  friend std::string to_string(Shape const& shape) {
    return detail::concat('[', detail::join(shape), ']');
  }

 private:
  Index extents_[max_dimensions]{};
  int ndim_ = 0;
};

/// The half-open interval [begin, end).
struct Range {
  Index begin = 0;  ///< The first position inside.
  Index end = 0;    ///< One past the last.

  /// @{
  /// They assume that `end` is not before `begin`.
  [[nodiscard]] SHARDLIB_HOST_DEVICE constexpr Index size() const { return end - begin; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE constexpr bool empty() const { return end == begin; }
  /// @}
  /// Empty ranges at different positions differ.
  friend bool operator==(Range const&, Range const&) = default;
  /// Such as "[0, 64)".
  friend std::string to_string(Range range) {
    return detail::concat('[', range.begin, ", ", range.end, ')');
  }
};

namespace detail {

/// The part of `range` inside `bounds`. An empty result still lies within `bounds`.
constexpr Range clamp(Range range, Range bounds) {
  return {std::clamp(range.begin, bounds.begin, bounds.end),
          std::clamp(range.end, bounds.begin, bounds.end)};
}

/// The `index`-th run of `length` elements, cut off at `total`.
constexpr Range chunk(Index total, Index length, Index index) {
  return clamp({index * length, (index + 1) * length}, {0, total});
}

}  // namespace detail
}  // namespace shardlib
