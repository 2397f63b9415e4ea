#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/optim/matrix_optimizer.hpp>

#include <cmath>
#include <numeric>

#include "support/bags.hpp"
#include "support/two_tensors.hpp"

namespace {

using test::Group;
using test::Index;
using test::TwoTensors;

sl::DenseOptions lion_options(sl::DType state_dtype = sl::DType::float32) {
  return {.lr = 0.01,
          .weight_decay = 0.5,
          .groups = {{sl::fewer_dimensions_than(2), {}, 0.0}},
          .state_dtype = state_dtype};
}

constexpr sl::WarmupCosine lion_schedule{2, 6, 0.001};

void take_steps(TwoTensors& problem, sl::Optimizer<test::Place>& optimizer, Index first,
                Index end) {
  for (Index step = first; step < end; ++step) {
    problem.backward(step);
    sl::step(optimizer, sl::NoClip{}, problem.world.stream());
  }
}

/// It keeps no state, and its rate falls with the count of updates.
struct BoundedSgd {
  static constexpr char const* name = "bounded";
  static constexpr std::array<char const*, 0> element_state{};
  using Coefficients = float;

  SHARDLIB_HOST_DEVICE static float coefficients(sl::UpdateRates now) {
    return float(now.lr / double(now.update));
  }

  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& weight, Pack const& gradient, Pack* /*state*/,
                                      float rate) {
    weight = weight + -gradient.min(0.25F).max(-0.5F) * gradient.abs() * rate;
  }
};

struct CentreRow {
  float* data;
  Index columns;

  SHARDLIB_HOST_DEVICE void operator()(Index row) const {
    float sum = 0;
    for (Index j = 0; j < columns; ++j) sum += data[row * columns + j];
    for (Index j = 0; j < columns; ++j) data[row * columns + j] -= sum / float(columns);
  }
};

/// Gradient centralisation, which needs whole rows.
struct Centred {
  static constexpr char const* name = "centred";
  static constexpr std::array<char const*, 0> element_state{};
  using Coefficients = float;

  SHARDLIB_HOST_DEVICE static float coefficients(sl::UpdateRates now) { return float(now.lr); }

  template <class Pack>
  SHARDLIB_INLINE static void advance(Pack& direction, Pack const& gradient, Pack* /*state*/,
                                      float /*rate*/) {
    direction = direction + gradient;
  }
  static void transform(sl::WholeMatrix<test::Place> const& matrix) {
    sl::for_each(matrix.stream, matrix.rows, CentreRow{matrix.data, matrix.columns});
  }
  template <class Pack>
  SHARDLIB_INLINE static void descend(Pack& weight, Pack const& direction, float rate) {
    weight = weight - direction * rate;
  }
};

struct UnnamedState : sl::rules::AdamW {
  static constexpr std::array element_state{"exp_avg"};
};

struct TwiceNamed : sl::rules::AdamW {
  static constexpr std::array element_state{"moment", "moment"};
};

struct FalselyTimeless : sl::rules::AdamW {
  static constexpr bool ignores_update = true;
};

static_assert(sl::ElementRule<Lion> && sl::RowRule<Lion> && !sl::MatrixRule<Lion, test::Place>);
static_assert(sl::MatrixRule<Centred, test::Place> && !sl::ElementRule<Centred> &&
              !sl::RowRule<Centred>);

}  // namespace

TEST_CASE("a user's Lion follows a plain loop, with groups and a schedule") {
  for (int const ranks : test::rank_counts()) {
    test::once_on_ranks(ranks, [](Group& world) {
      TwoTensors problem{world};
      test::PlainLion plain{test::widened(problem.weights())};
      sl::DenseOptimizer lion{problem.fsdp, Lion{}, lion_options(), lion_schedule};
      take_steps(problem, lion, 0, 5);
      for (Index step = 0; step < 5; ++step)
        plain.update(test::plain_gradients(plain.weights, step), lion_schedule(0.01, step), 0.5);
      CHECK(test::largest_difference(problem.weights(), plain.weights) < 1e-6);
    });
  }
}

TEST_CASE("a user's rule with bf16 state resumes on other ranks with the bits of one rank") {
  test::ScratchFolder const folder;
  test::SharedArray<float> expected{test::both_sizes};
  auto const run = [&](int ranks, Index first, Index end) {
    test::once_on_ranks(ranks, [&](Group& world) {
      TwoTensors problem{world};
      sl::DenseOptimizer lion{problem.fsdp, Lion{}, lion_options(sl::DType::bfloat16),
                              lion_schedule};
      if (first > 0) sl::load(world, folder.path() / "run", {problem.fsdp, lion});
      take_steps(problem, lion, first, end);
      if (end < 6) return sl::save(world, folder.path() / "run", {problem.fsdp, lion});
      if (first == 0) std::ranges::copy(problem.weights(), expected.begin());
      if (first > 0) CHECK(test::same_bits(problem.weights(), expected));
    });
  };
  run(1, 0, 6);
  run(test::rank_counts().back(), 0, 3);
  for (int const ranks : test::rank_counts()) run(ranks, 3, 6);
}

TEST_CASE("a rule without state has bounds, and its count of updates is saved") {
  test::ScratchFolder const folder;
  test::once_on_ranks(test::rank_counts().back(), [&](Group& world) {
    TwoTensors problem{world};
    std::vector<double> plain = test::widened(problem.weights());
    for (Index step = 0; step < 3; ++step) {
      sl::DenseOptimizer optimizer{problem.fsdp, BoundedSgd{}, {.lr = 0.5}};
      auto const path = [&](Index steps) { return folder.path() / std::to_string(steps); };
      if (step > 0) sl::load(world, path(step), optimizer);
      take_steps(problem, optimizer, step, step + 1);
      sl::save(world, path(step + 1), optimizer);
      CHECK(optimizer.state_bytes() == 0);
      for (std::size_t i = 0; double const gradient : test::plain_gradients(plain, step))
        plain[i++] -=
            std::clamp(gradient, -0.5, 0.25) * std::abs(gradient) * 0.5 / double(step + 1);
    }
    CHECK(test::largest_difference(problem.weights(), plain) < 1e-6);
  });
}

TEST_CASE("a user's matrix rule sees whole rows, however the matrix is cut") {
  for (int const ranks : test::rank_counts()) {
    test::once_on_ranks(ranks, [](Group& world) {
      TwoTensors problem{world};
      std::vector<double> plain = test::widened(problem.weights());
      sl::MatrixOptimizer centred{
          problem.fsdp, Centred{}, nullptr, {.lr = 0.1, .only = sl::name_contains("matrix")}};
      take_steps(problem, centred, 0, 2);
      for (Index step = 0; step < 2; ++step) {
        std::vector<double> const gradients = test::plain_gradients(plain, step);
        for (Index i = 0; i < test::matrix_size; ++i) {
          auto const row = gradients.begin() + (i - i % test::matrix_columns);
          plain[i] -= 0.1 * (gradients[i] - std::accumulate(row, row + test::matrix_columns, 0.0) /
                                                test::matrix_columns);
        }
      }
      CHECK(test::largest_difference(problem.weights(), plain) < 1e-6);
    });
  }
}

TEST_CASE("ranks whose rules differ are refused, although the rule describes nothing") {
  if (test::rank_counts().back() < 2) return;
  test::once_on_ranks(2, [](Group& world) {
    TwoTensors problem{world};
    for (Lion const other : {Lion{.beta1 = 0.5F}, Lion{.beta2 = 0.5F}}) {
      test::check_throws<sl::MismatchError>(
          [&] { sl::DenseOptimizer const lion{problem.fsdp, world.rank() == 0 ? Lion{} : other}; },
          {"lion with settings"});
    }
  });
}

TEST_CASE("the same Lion updates tables' rows, with groups, and a clipper cannot read those") {
  test::once_on_ranks(test::rank_counts().back(), [](Group& world) {
    sl::Tables const declared{{"slow", 9, 3}, {"fast", 9, 3}};
    test::ShardedTables tables{world,
                               declared,
                               test::plan_with(declared, sl::TableSharding::row_wise, world.size()),
                               {.capacity = 8}};
    sl::SparseOptimizer lion{
        tables, Lion{}, {.lr = 0.25, .groups = {{sl::name_contains("fast"), 0.5}}}};
    sl::Lookup lookup{tables};
    test::Bags const bags{{"slow", "fast"}, {1, 1}, {4, 7}};
    auto const pass = [&] {
      auto const rows = lookup.forward(bags, world.stream());
      std::array const seen{test::download(world, rows["slow"]),
                            test::download(world, rows["fast"])};
      auto const gradients = lookup.gradients(world.stream());
      for (char const* const table : {"slow", "fast"})
        test::upload(world, gradients[table], {3, 0, -0.01F});
      lookup.backward(world.stream());
      return seen;
    };
    auto const before = pass();
    sl::step(
        lion, [](sl::Gradients<test::Place>& gradients) { gradients.scale(0.5); }, world.stream());
    auto const after = pass();
    for (std::size_t table = 0; float const rate : {0.25F, 0.5F}) {
      std::vector<float> const& was = before.at(table);
      CHECK(after.at(table++) == std::vector{was[0] - rate, was[1], was[2] + rate});
    }
    auto const by_tensor = [](sl::Gradients<test::Place>& gradients) {
      static_cast<void>(gradients.norms());
    };
    test::check_throws<sl::UsageError>([&] { sl::step(lion, by_tensor, world.stream()); },
                                       {"cannot see a table's gradient"});
    CHECK(pass() == after);
  });
}

TEST_CASE("a rule that misstates its state or its use of the count is refused") {
  test::once_on_ranks(1, [](Group& world) {
    TwoTensors problem{world};
    auto const refuses = [&](auto rule, std::string_view words) {
      test::check_throws<sl::UsageError>([&] { sl::DenseOptimizer const made{problem.fsdp, rule}; },
                                         {words});
    };
    refuses(UnnamedState{}, "writes state[1]");
    refuses(TwiceNamed{}, "'moment' twice");
    refuses(FalselyTimeless{}, "depends on `update`");
  });
}
