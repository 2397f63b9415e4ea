#include <shardlib/optim/clip.hpp>
#include <shardlib/optim/sgd.hpp>

#include <cmath>
#include <deque>
#include <limits>

#include "support/two_tensors.hpp"

namespace {

using test::Group;
using test::Index;
using test::TwoTensors;
using StepGradients = sl::Gradients<test::Place>;

struct WithinWeight {
  template <class Pack>
  SHARDLIB_INLINE Pack operator()(Pack const& gradient, Pack const& weight) const {
    return gradient.min(weight.abs()).max(-weight.abs());
  }
};

/// Bounds the bias's elements, brings each tensor's norm to 2, and then halves all.
void clip_in_every_way(StepGradients& gradients) {
  gradients.transform(WithinWeight{}, sl::name_contains("bias"));
  auto const tensors = gradients.tensors();
  for (std::size_t i = 0; double const norm : gradients.norms())
    gradients.scale(*tensors[i++], 2 / norm);
  gradients.scale(0.5);
}

std::vector<double> after_clipping_in_every_way(std::vector<double> weights) {
  std::vector<double> gradients = test::plain_gradients(weights, 0);
  std::array<double, 2> squares{};
  for (Index i = 0; i < test::both_sizes; ++i) {
    bool const is_bias = i >= test::matrix_size;
    if (is_bias)
      gradients[i] = std::clamp(gradients[i], -std::abs(weights[i]), std::abs(weights[i]));
    squares.at(is_bias ? 1 : 0) += gradients[i] * gradients[i];
  }
  for (Index i = 0; i < test::both_sizes; ++i)
    weights[i] -= gradients[i] / std::sqrt(squares.at(i >= test::matrix_size ? 1 : 0));
  return weights;
}

/// It is not marked to be inlined, as a newcomer's may not be.
struct Times {
  float factor;

  template <class Pack>
  SHARDLIB_HOST_DEVICE Pack operator()(Pack const& gradient, Pack const& /*weight*/) const {
    return gradient * factor;
  }
};

struct CountingClipper {
  void operator()(StepGradients& gradients) { gradients.transform(Times{float(++calls)}); }

  int calls = 1;
};

double plain_norm(std::vector<double> const& gradients) {
  double squares = 0;
  for (double const gradient : gradients) squares += gradient * gradient;
  return std::sqrt(squares);
}

}  // namespace

TEST_CASE("a user's clipper bounds elements and tensors, with the same bits on any ranks") {
  test::SharedArray<float> of_one_rank{test::both_sizes};
  for (int const ranks : test::rank_counts()) {
    for (auto const strategy : {sl::Strategy::full_shard, sl::Strategy::no_shard}) {
      test::once_on_ranks(ranks, [&](Group& world) {
        TwoTensors problem{world, "", {.strategy = strategy}};
        auto const expected = after_clipping_in_every_way(test::widened(problem.weights()));
        sl::Sgd matrix{problem.fsdp, {.lr = 1, .only = sl::name_contains("matrix")}};
        sl::Sgd bias{problem.fsdp, {.lr = 1, .only = sl::name_contains("bias")}};
        problem.backward(0);
        CHECK(sl::step(std::tie(matrix, bias), clip_in_every_way, world.stream())
                  .read()
                  .clip_factor == 0.5);
        std::vector<float> const found = problem.weights();
        CHECK(test::largest_difference(found, expected) < 1e-6);
        if (ranks == 1) std::ranges::copy(found, of_one_rank.begin());
        CHECK(test::same_bits(found, of_one_rank));
      });
    }
  }
}

TEST_CASE("a Clipper runs a user's clipper in place, and tells each kind of norm") {
  test::once_on_ranks(test::rank_counts().back(), [](Group& world) {
    TwoTensors problem{world};
    std::vector<double> const weights = test::widened(problem.weights());
    std::vector<double> l1;
    std::vector<double> max;
    sl::Clipper clipper{problem.fsdp, [&](StepGradients& gradients) {
                          l1 = gradients.norms(sl::Norm::l1);
                          max = gradients.norms(sl::Norm::max);
                          clip_in_every_way(gradients);
                        }};
    sl::Sgd sgd{problem.fsdp, {.lr = 1}};
    problem.backward(0);
    clipper(world.stream());
    sl::step(sgd, sl::NoClip{}, world.stream());
    CHECK(test::largest_difference(problem.weights(), after_clipping_in_every_way(weights)) < 1e-6);
    double sum = 0;
    double largest = 0;
    std::vector<double> const gradients = test::plain_gradients(weights, 0);
    for (Index i = 0; i < test::matrix_size; ++i) {
      sum += std::abs(gradients[i]);
      largest = std::max(largest, std::abs(gradients[i]));
    }
    CHECK(l1.at(0) == doctest::Approx(sum));
    CHECK(max.at(0) == doctest::Approx(largest));
  });
}

TEST_CASE("parts in a list of any length share one norm, in a step and in a Clipper") {
  test::once_on_ranks(test::rank_counts().back(), [](Group& world) {
    std::deque<TwoTensors> parts;
    std::deque<sl::Sgd<test::Place>> optimizers;
    std::vector<sl::ParameterRef<test::Place>> sources;
    std::vector<std::vector<double>> expected;
    double squares = 0;
    for (int i = 0; i < 3; ++i) {
      TwoTensors& part = parts.emplace_back(world, std::to_string(i));
      optimizers.emplace_back(part.fsdp, sl::SgdOptions{.lr = 1});
      sources.emplace_back(part.fsdp);
      squares += std::pow(plain_norm(test::plain_gradients(
                              expected.emplace_back(test::widened(part.weights())), 0)),
                          2);
    }
    sl::Clipper logger{sources, sl::NoClip{}};
    for (TwoTensors& part : parts) part.backward(0);
    CHECK(logger(world.stream()).read().grad_norm == doctest::Approx(std::sqrt(squares)));
    int calls = 0;
    auto const to_one = [&](StepGradients& gradients) {
      ++calls;
      gradients.clip(sl::ClipOptions{1.0});
    };
    sl::step(optimizers, to_one, world.stream());
    CHECK(calls == 1);
    for (std::size_t part = 0; part < parts.size(); ++part) {
      for (std::size_t i = 0; double const gradient : test::plain_gradients(expected[part], 0))
        expected[part][i++] -= gradient / std::sqrt(squares);
      CHECK(test::largest_difference(parts[part].weights(), expected[part]) < 1e-6);
    }
  });
}

TEST_CASE("a clipper changes nothing in a step that is skipped, or if it throws") {
  test::once_on_ranks(test::rank_counts().back(), [](Group& world) {
    TwoTensors problem{world};
    sl::Sgd sgd{problem.fsdp, {.lr = 1}};
    std::vector<float> const before = problem.weights();
    auto const step_with = [&](auto const& clipper) {
      return sl::step(sgd, clipper, world.stream()).read();
    };

    problem.fsdp.idle(sl::Pass::backward, world.stream());
    CHECK(step_with([](StepGradients& gradients) {
            CHECK_FALSE(gradients.norm());
            CHECK(gradients.norms().empty());
            clip_in_every_way(gradients);
          }).skipped);

    auto const refuses = [&](auto const& clipper, std::string_view words) {
      problem.backward(0);
      test::check_throws<sl::UsageError>([&] { step_with(clipper); }, {words});
      CHECK_FALSE(problem.fsdp.has_pending_gradients());
    };
    refuses(
        [](StepGradients& gradients) { gradients.scale(std::numeric_limits<double>::infinity()); },
        "finite");
    refuses([](StepGradients& gradients) { gradients.clip(sl::ClipOptions{1, sl::Norm::max}); },
            "needs the max norm");
    refuses([](StepGradients& gradients) { gradients.scale(sl::TensorInfo{"bias", {}}, 0.5); },
            "not one of");
    refuses(
        [](StepGradients& gradients) {
          clip_in_every_way(gradients);
          gradients.clip(sl::ClipOptions{1});
        },
        "no longer holds");
    problem.backward(0);
    auto const overflowing = [](StepGradients& gradients) {
      gradients.transform(Times{std::numeric_limits<float>::infinity()});
    };
    test::check_throws<sl::NumericError>([&] { step_with(overflowing); }, {"'matrix'", "NaN"});
    CHECK(test::same_bits(problem.weights(), before));
  });
}

TEST_CASE("a Clipper borrows a named clipper") {
  test::once_on_ranks(1, [](Group& world) {
    TwoTensors problem{world};
    CountingClipper counting;
    sl::Clipper clipper{problem.fsdp, counting};
    problem.backward(0);
    double const norm = clipper(world.stream()).read().grad_norm;
    CHECK(clipper(world.stream()).read().grad_norm == doctest::Approx(2 * norm));
    CHECK(counting.calls == 3);
  });
}

TEST_CASE("ranks whose clippers differ are found out") {
  if (test::rank_counts().back() < 2) return;
  for (int kind = 0; kind < 3; ++kind) {
    auto const differing = [kind](StepGradients& gradients) {
      int const rank = gradients.group().rank();
      if (kind == 0) gradients.clip(sl::ClipOptions{1.0 + rank});
      if (kind == 1) gradients.transform(Times{float(1 + rank)});
      if (kind == 2) gradients.scale(*gradients.tensors().at(rank), 0.5);
    };
    auto const run = [&](Group& world) {
      TwoTensors problem{world};
      sl::Sgd sgd{problem.fsdp};
      for (Index step = 0; step < 2; ++step) {
        problem.backward(step);
        static_cast<void>(sl::step(sgd, differing, world.stream()).read());
      }
    };
    test::check_throws<sl::MismatchError>([&] { test::once_on_ranks(2, run); }, {"ranks"});
  }
}

TEST_CASE("a user's source whose replicas are all primary is refused") {
  if (test::rank_counts().back() < 2) return;
  /// It shows a replicated model, but forgets which replica counts.
  struct AllPrimary {
    using Place = test::Place;
    [[nodiscard]] Group const& group() const { return model.world; }
    [[nodiscard]] auto shards() const { return model.fsdp.shards(); }
    [[nodiscard]] auto const& parameters() const { return listed; }
    [[nodiscard]] auto totals() const { return model.fsdp.totals(); }
    void begin_access(test::Stream stream) const { model.fsdp.begin_access(stream); }
    void end_write(test::Stream stream) const { model.fsdp.end_write(stream); }
    void end_update(test::Stream stream) const { model.fsdp.end_update(stream); }
    void clear_gradients(test::Stream stream) const { model.fsdp.clear_gradients(stream); }

    TwoTensors& model;
    std::vector<sl::Parameter> listed{model.fsdp.parameters().begin(),
                                      model.fsdp.parameters().end()};
  };
  test::once_on_ranks(2, [](Group& world) {
    TwoTensors model{world, "", {.strategy = sl::Strategy::no_shard}};
    AllPrimary source{model};
    for (sl::Parameter& parameter : source.listed) parameter.master.primary = true;
    test::check_throws<sl::UsageError>([&] { sl::Sgd const sgd{source}; }, {"primary elements"});
  });
}
