// A table in the user's own memory, under the library's sparse optimizers.

#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/embedding/row_gradient_log.hpp>

#include <cmath>
#include <numeric>

#include "support/bags.hpp"

namespace own_rows {
namespace {

using test::Index;
using Floats = std::vector<float>;

constexpr Index height = 7;
constexpr Index width = 67;

Floats first_values() {
  Floats values(height * width);
  for (int i = 0; float& value : values) value = static_cast<float>(i++ % 13) / 8;
  return values;
}

/// It has only what `RowSource` asks for, and what guards its checkpoints.
struct OwnTable {
  using Place = test::Place;

  explicit OwnTable(test::Group const& group)
      : world{group},
        own{height * group.rank() / group.size(), height * (group.rank() + 1) / group.size()},
        memory{test::upload(group, rows_of(first_values()))},
        sums{test::upload(group, std::vector<sl::Totals>{{2, 0}})},
        block{{&info,
               {{own.begin, 0}, {own.size(), width}},
               {0, own.size() * width},
               memory.data(),
               sl::DType::float32,
               Place::memory}} {}

  [[nodiscard]] Floats rows_of(Floats const& whole) const {
    return {whole.begin() + own.begin * width, whole.begin() + own.end * width};
  }

  auto const& group() const { return world; }
  auto shards() const { return std::span{&block.weights, 1}; }
  auto row_shards() const { return std::span{&block, 1}; }
  auto row_gradient(std::size_t /*block*/) { return log.gradient(); }
  auto totals() const { return sums.data(); }
  auto seed() const { return 0U; }
  bool has_pending_gradients() const { return !log.empty(); }
  sl::Scope claim(auto /*tables*/, auto const& /*hook*/) { return sl::Scope{nullptr}; }
  void clear_gradients(test::Stream /*stream*/) { log.clear(); }
  void begin_access(test::Stream /*stream*/) {}
  void end_write(test::Stream /*stream*/) {}
  void end_update(test::Stream /*stream*/) {}

  test::Group world;
  sl::Range own;
  sl::TensorInfo info{"own", {height, width}};
  sl::Buffer<float, Place> memory;
  sl::Buffer<sl::Totals, Place> sums;
  sl::RowShard block;
  sl::RowGradientLog<Place> log{world, block};
};

static_assert(sl::RowSource<OwnTable> && sl::RowSource<test::ShardedTables>);

/// The ids come out of order, and repeat. Row 2 is never used.
std::vector<Index> ids_at(int step) { return {6, step % 2, 3 + step % 3, 6, 0}; }

float gradient_at(int step, std::size_t use, Index column) {
  return static_cast<float>((7 * step + 3 * static_cast<Index>(use) + column) % 11 - 4);
}

/// Row-wise Adagrad at the rate 0.5, on gradients of weight 2 that are clipped to a norm of 1.
struct PlainLoop {
  Floats weights = first_values();
  std::vector<double> squares = std::vector<double>(height);

  /// Returns the norm.
  double take(int step) {
    std::vector<double> mean(height * width);
    for (std::size_t use = 0; Index const id : ids_at(step)) {
      for (Index j = 0; j < width; ++j) mean[id * width + j] += gradient_at(step, use, j) / 2;
      ++use;
    }
    double const norm = std::sqrt(std::inner_product(mean.begin(), mean.end(), mean.begin(), 0.0));
    for (Index i = 0; i < height * width; ++i)
      squares[i / width] += std::pow(mean[i] / norm, 2) / width;
    for (Index i = 0; i < height * width; ++i)
      weights[i] -= static_cast<float>(mean[i] / norm / 2 / (std::sqrt(squares[i / width]) + 1e-8));
    return norm;
  }
};

TEST_CASE("a user's own table trains as a plain loop does, and resumes on other ranks") {
  test::ScratchFolder const folder;
  for (int begin = 0; int const ranks : {1, 8, 3}) {
    test::once_on_ranks(ranks, [&](test::Group& world) {
      OwnTable table{world};
      sl::SparseOptimizer rowwise{table, {}, {.lr = 0.5}};
      if (begin > 0) sl::load(world, folder.path() / "saved", sl::State{table, rowwise});
      PlainLoop plain;
      for (int step = 0; step < begin; ++step) plain.take(step);
      for (int step = begin; step < begin + 2; ++step) {
        for (std::size_t use = 0; Index const id : ids_at(step)) {
          Floats row;
          for (Index j = 0; j < width; ++j) row.push_back(gradient_at(step, use, j));
          ++use;
          if (id < table.own.begin || id >= table.own.end) continue;
          auto const placed = test::upload(world, row);
          table.log.add({&id, 1}, {placed.data(), row.size()});
        }
        CHECK(sl::step(rowwise, sl::Clip<sl::L2>{1}, world.stream()).read().grad_norm ==
              doctest::Approx(plain.take(step)));
      }
      CHECK(std::ranges::equal(test::download(world, table.memory), table.rows_of(plain.weights),
                               [](float a, float b) { return std::abs(a - b) < 1e-5; }));
      sl::save(world, folder.path() / "saved", sl::State{table, rowwise});
    });
    begin += 2;
  }
}

TEST_CASE("a user's own table is not loaded while any rank has gradients for it") {
  test::ScratchFolder const folder;
  test::once_on_ranks(2, [&](test::Group& world) {
    OwnTable table{world};
    sl::SparseOptimizer rowwise{table, {}, {.lr = 0.5}};
    auto const load = [&] { sl::load(world, folder.path() / "saved", sl::State{table, rowwise}); };
    sl::save(world, folder.path() / "saved", sl::State{table, rowwise});
    auto const ones = test::upload(world, Floats(width, 1));
    if (world.rank() == 1) table.log.add({&table.own.begin, 1}, {ones.data(), width});
    test::check_throws<sl::UsageError>(load, {"`step` or `discard`"});
    sl::discard(rowwise, world.stream());
    load();
    CHECK(table.log.empty());
  });
}

TEST_CASE("a log refuses rows of another block, and gradients of the wrong size") {
  test::once_on_ranks(2, [](test::Group& world) {
    OwnTable table{world};
    auto const ones = test::upload(world, Floats(2 * width, 1));
    std::span<float const> const two_rows{ones.data(), 2 * width};
    for (Index const id : {table.own.begin - 1, table.own.end}) {
      test::check_throws<sl::UsageError>(
          [&] { table.log.add(std::vector{table.own.begin, id}, two_rows); },
          {"id " + std::to_string(id), "outside"});
    }
    test::check_throws<sl::ShapeError>([&] { table.log.add({&table.own.begin, 1}, two_rows); },
                                       {"134 elements", "Give 67"});
    CHECK(table.log.gradient().count == 0);
  });
}

}  // namespace
}  // namespace own_rows
