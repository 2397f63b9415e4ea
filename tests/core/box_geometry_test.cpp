#include <shardlib/core/box_index.hpp>

#include <doctest/doctest.h>

#include <algorithm>
#include <iterator>
#include <vector>

#include "support/random_shapes.hpp"

namespace {

/// The tensor's positions that a box holds, found by testing every one.
std::vector<sl::Index> positions_in(sl::Box const& box, sl::Shape const& shape) {
  std::vector<sl::Index> found;
  for (sl::Index position = 0; position < shape.numel(); ++position) {
    bool inside = true;
    sl::Index rest = position;
    for (int dim = shape.ndim() - 1; dim >= 0; rest /= shape[dim--]) {
      sl::Index const at = rest % shape[dim] - box.offsets[dim];
      inside &= at >= 0 && at < box.sizes[dim];
    }
    if (inside) found.push_back(position);
  }
  return found;
}

}  // namespace

TEST_CASE("parts, intersections and overlaps of random boxes match a count of their elements") {
  test::RandomShapes random{1};
  for (int round = 0; round < 3000; ++round) {
    sl::Shape const shape = random.shape();
    sl::Box const a = random.box_in(shape);
    sl::Box const b = random.box_in(shape);
    auto const in_a = positions_in(a, shape);
    auto const in_b = positions_in(b, shape);

    sl::Range const part = random.range_in(a.numel());
    auto const pieces = sl::detail::boxes_of_part(a, part);
    std::vector<sl::Index> in_pieces;
    for (sl::Box const& piece : pieces) {
      std::ranges::copy(positions_in(piece, shape), std::back_inserter(in_pieces));
    }
    CHECK(in_pieces == std::vector(in_a.begin() + part.begin, in_a.begin() + part.end));
    CHECK(std::ssize(pieces) <= std::max(2 * shape.ndim() - 1, 1));
    CHECK_FALSE(sl::detail::BoxIndex{pieces}.find_overlap());
    std::uint64_t marks = 0;
    for (sl::Box const& piece : pieces) marks += sl::detail::tiling_mark(piece);
    CHECK((marks == sl::detail::tiling_mark(a)) == (part.size() == a.numel()));

    std::vector<sl::Index> expected;
    std::ranges::set_intersection(in_a, in_b, std::back_inserter(expected));
    CHECK(positions_in(sl::detail::intersection(a, b), shape) == expected);
    CHECK(sl::detail::BoxIndex{{a, b}}.find_overlap().has_value() == !expected.empty());
    if (a.numel() > 0)
      CHECK((sl::detail::tiling_mark(a) == sl::detail::tiling_mark(b)) == (a == b));
  }
}
