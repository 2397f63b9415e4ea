#include <shardlib/device/task_table.hpp>
#include <shardlib/kernels/row_update.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "support/harness.hpp"

// However lanes share a row or a block, its sums have the bits of these plain loops.

namespace {

using test::Group;
using test::Index;
using LaneLoops = sl::detail::Loops<test::Place>;

/// Of many sizes, so that another order of additions would round differently.
template <class T>
std::vector<T> spread_values(Index count) {
  std::mt19937 random{static_cast<unsigned>(count)};
  std::vector<T> values;
  while (std::ssize(values) < count) {
    auto const digits = static_cast<float>(static_cast<int>(random() % 200001) - 100000);
    values.emplace_back(std::ldexp(digits, -12 - static_cast<int>(random() % 9)));
  }
  return values;
}

/// What the block at `first` gives to a norm.
template <class T>
float plain_block_norm(T const* values, Index first, Index end, sl::Norm norm) {
  std::array<float, 64> terms{};
  for (Index i = first; i < std::min(first + 64, end); ++i) {
    float const size = std::abs(float{values[i]});
    terms[i - first] = norm == sl::Norm::l2 ? sl::detail::ieee::multiply(size, size) : size;
  }
  if (norm == sl::Norm::max) return *std::ranges::max_element(terms);
  for (int half = 32; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) terms[i] += terms[i + half];
  }
  return terms[0];
}

template <class T>
void check_norms_of_blocks(Group& world, sl::Norm norm) {
  std::vector<T> const values = spread_values<T>(2600);
  auto const placed = test::upload(world, values);
  sl::detail::TaskTable<sl::detail::NormBlocks, test::Place> tasks;
  sl::detail::ExactSum expected{};
  for (sl::Range const run : {sl::Range{0, 5}, {8, 2600}, {3, 400}, {16, 84}, {0, 1027}}) {
    tasks.add({{const_cast<T*>(placed.data()) + run.begin, sl::dtype_of<T>}, norm}, run.size());
    for (Index first = run.begin; first < run.end; first += 64)
      expected.add(plain_block_norm(values.data(), first, run.end, norm));
  }
  tasks.upload(world.stream(), world.allocator());
  auto sum = test::upload(world, std::vector{expected});
  LaneLoops::sum_blocks(world.stream(), tasks.list(), sum.data());
  CHECK(test::same_bits(test::download(world, sum), std::vector{expected}));
}

template <class T>
void check_sums_of_rows(Group& world, sl::Norm norm, Index width) {
  constexpr Index rows = 11;
  std::vector<Index> const starts{0, 1, 1, 4, 8, 15, 23, 60};
  Index const segments = std::ssize(starts) - 1;
  std::vector<T> const table = spread_values<T>(rows * width);
  std::vector<float> const weights = spread_values<float>(starts.back());
  std::vector<Index> ids;
  std::vector<float> sums(segments * width);
  std::vector<float> norms(segments);
  for (Index segment = 0; segment < segments; ++segment) {
    float* const sum = sums.data() + segment * width;
    for (Index k = starts[segment]; k < starts[segment + 1]; ++k) {
      Index const id = ids.emplace_back(k * k % rows);
      for (Index j = 0; j < width; ++j)
        sum[j] += sl::detail::ieee::multiply(table[id * width + j], weights[k]);
    }
    for (Index first = 0; first < width; first += 64) {
      float const part = plain_block_norm(sum, first, width, norm);
      norms[segment] =
          norm == sl::Norm::max ? std::max(norms[segment], part) : norms[segment] + part;
    }
  }

  auto const placed_table = test::upload(world, table);
  auto const placed_starts = test::upload(world, starts);
  auto const placed_ids = test::upload(world, ids);
  auto const placed_weights = test::upload(world, weights);
  sl::RowSums const work{
      placed_table.data(), sl::dtype_of<T>,       width,        width, placed_starts.data(),
      placed_ids.data(),   placed_weights.data(), starts.back()};
  auto out = test::upload(world, std::vector(sums.size(), 1.F));
  LaneLoops::for_each_row(world.stream(), segments,
                          sl::detail::WriteRowSums{work, out.data(), width});
  CHECK(test::same_bits(test::download(world, out), sums));
  LaneLoops::for_each_row(world.stream(), segments,
                          sl::detail::MeasureRows{work, norm, out.data()});
  CHECK(test::same_bits(test::download(world, out.data(), segments), norms));
}

}  // namespace

TEST_CASE("blocks and rows of any width are summed in one order") {
  test::once_on_ranks(1, [](Group& world) {
    for (sl::Norm const norm : {sl::Norm::l1, sl::Norm::l2, sl::Norm::max}) {
      check_norms_of_blocks<float>(world, norm);
      check_norms_of_blocks<sl::bf16>(world, norm);
      for (Index const width : {1, 3, 4, 7, 8, 12, 17, 24, 32, 33, 40, 64, 67, 100, 136}) {
        CAPTURE(width);
        check_sums_of_rows<float>(world, norm, width);
        check_sums_of_rows<sl::bf16>(world, norm, width);
      }
    }
  });
}
