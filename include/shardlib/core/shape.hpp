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
  static constexpr int max_dimensions = 8;
  /// Small enough that the size in bytes of any dtype fits in an `Index`.
  static constexpr Index max_elements = Index{1} << 59;

  Shape() = default;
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

  static Shape zeros(int ndim) {
    Shape shape;
    shape.ndim_ = ndim;
    return shape;
  }

  [[nodiscard]] SHARDLIB_HOST_DEVICE int ndim() const { return ndim_; }
  SHARDLIB_HOST_DEVICE Index operator[](int dim) const { return extents_[dim]; }
  SHARDLIB_HOST_DEVICE Index& operator[](int dim) { return extents_[dim]; }
  [[nodiscard]] Index const* begin() const { return extents_; }
  [[nodiscard]] Index const* end() const { return extents_ + ndim_; }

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

  friend bool operator==(Shape const&, Shape const&) = default;
  friend std::string to_string(Shape const& shape) {
    return detail::concat('[', detail::join(shape), ']');
  }

 private:
  Index extents_[max_dimensions]{};
  int ndim_ = 0;
};

/// The half-open interval [begin, end).
struct Range {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] SHARDLIB_HOST_DEVICE constexpr Index size() const { return end - begin; }
  [[nodiscard]] SHARDLIB_HOST_DEVICE constexpr bool empty() const { return end == begin; }
  friend bool operator==(Range const&, Range const&) = default;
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
