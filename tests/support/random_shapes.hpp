#pragma once

#include <shardlib/core/box.hpp>

#include <algorithm>
#include <random>

namespace test {

/// Seeded shapes and boxes for property tests. Scalars and empty ones are among them.
class RandomShapes {
 public:
  explicit RandomShapes(unsigned seed) : engine_{seed} {}

  /// From 0 to `limit` - 1.
  sl::Index below(sl::Index limit) { return static_cast<sl::Index>(engine_() % limit); }

  sl::Shape shape(sl::Index longest = 6) {
    sl::Shape shape = sl::Shape::origin(static_cast<int>(below(5)));
    for (int dim = 0; dim < shape.ndim(); ++dim)
      shape[dim] = below(25) == 0 ? 0 : 1 + below(longest);
    return shape;
  }

  sl::Range range_in(sl::Index size) {
    sl::Index const first = below(size + 1);
    sl::Index const second = below(size + 1);
    return {std::min(first, second), std::max(first, second)};
  }

  sl::Box box_in(sl::Shape const& shape) {
    sl::Box box = sl::Box::whole(shape);
    for (int dim = 0; dim < shape.ndim(); ++dim) {
      if (below(3) == 0) continue;
      sl::Range const extent = range_in(shape[dim]);
      box.offsets[dim] = extent.begin;
      box.sizes[dim] = extent.size();
    }
    return box;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace test
