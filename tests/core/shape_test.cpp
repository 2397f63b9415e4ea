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
    Index const begin = below(box.numel() + 1);
    sl::Range const part{begin, begin + below(box.numel() - begin + 1)};
    std::vector<Index> listed;
    sl::detail::for_each_run(box, shape, part, 7, [&](sl::Range run, Index offset) {
      CHECK(offset == std::ssize(listed));
      CHECK(run.size() <= 7);
      for (Index element = run.begin; element < run.end; ++element) listed.push_back(element);
    });
    CHECK(listed == std::vector(inside.begin() + part.begin, inside.begin() + part.end));
  }
}
