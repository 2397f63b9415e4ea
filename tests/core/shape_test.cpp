#include <shardlib/core/box.hpp>

#include <random>
#include <vector>

#include "support/checks.hpp"

using sl::Index;

TEST_CASE("shapes count in 64 bits, and refuse what cannot be") {
  CHECK(sl::Shape{}.numel() == 1);
  CHECK(sl::Shape{0, 8}.numel() == 0);
  CHECK(sl::Shape{65536, 32769}.numel() == 2'147'549'184);
  constexpr Index huge = Index{1} << 40;
  test::check_throws<sl::ShapeError>([] { return sl::Shape{huge, huge}.numel(); },
                                     {"[1099511627776, 1099511627776]", "overflows"});
  test::check_throws<sl::ShapeError>([] { return sl::Shape{3, -1}; }, {"[3, -1]", "negative"});
  test::check_throws<sl::ShapeError>([] { return sl::Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}; },
                                     {"limit of 8"});
}

TEST_CASE("the runs of a box list its elements in row-major order") {
  std::mt19937 random{2};
  auto const below = [&](Index bound) { return static_cast<Index>(random()) % bound; };
  for (int trial = 0; trial < 500; ++trial) {
    sl::Shape shape = sl::Shape::origin(static_cast<int>(below(5)));
    sl::Box box = sl::Box::whole(shape);
    for (int dim = 0; dim < shape.ndim(); ++dim) {
      shape[dim] = 1 + below(4);
      box.offsets[dim] = below(2) * below(shape[dim]);
      box.sizes[dim] = shape[dim] - box.offsets[dim] - below(2);
    }
    std::vector<Index> inside;
    for (Index element = 0; element < shape.numel(); ++element) {
      bool is_inside = true;
      Index rest = element;
      for (int dim = shape.ndim() - 1; dim >= 0; rest /= shape[dim--]) {
        Index const at = rest % shape[dim] - box.offsets[dim];
        is_inside = is_inside && at >= 0 && at < box.sizes[dim];
      }
      if (is_inside) inside.push_back(element);
    }
    std::vector<Index> listed;
    listed.reserve(inside.size());
    for (Index i = 0; i < box.numel(); ++i) listed.push_back(box.global_index(shape, i));
    CHECK(listed == inside);
    if (inside.empty()) continue;
    Index const run = sl::detail::run_length(box, shape);
    CHECK(inside[run - 1] == inside[0] + run - 1);
    CHECK((run == box.numel() || inside[run] > inside[0] + run));
  }
}
