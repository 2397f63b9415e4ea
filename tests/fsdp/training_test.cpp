#include <chrono>
#include <random>
#include <thread>
#include <vector>

#include "support/toy_engine.hpp"

namespace {

using test::Group;
using test::Index;

constexpr int toy_steps = 4;
constexpr int toy_micro_batches = 7;

/// All that a run produces: the weights, then each step's norm and loss.
struct Outcome {
  Index weights = test::toy_model().numel();
  test::SharedArray<double> values{static_cast<std::size_t>(weights + 2 * toy_steps)};
};

/// Calls `visit(position in an Outcome, value)` for what this rank knows.
template <class Precision, class Visit>
void train(Group const& world, sl::ShardingOptions const& options, Visit visit,
           bool dawdles = false) {
  test::ToyEngine<Precision> engine{world, options};
  std::mt19937 random{static_cast<unsigned>(world.rank())};
  engine.during_compute = [&] {
    if (dawdles && random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds{300});
  };
  for (Index step = 0; step < toy_steps; ++step) {
    sl::StepReport const report = engine.step(toy_micro_batches, world.stream()).read();
    CHECK(report.updates == step + 1);
    visit(engine.starts.back() + 2 * step, report.grad_norm);
    visit(engine.starts.back() + 2 * step + 1, report.loss);
  }
  engine.for_each_weight(visit);
}

/// The same training as a plain loop in double precision.
Outcome train_plainly() {
  Outcome outcome;
  std::span const weights = outcome.values.first(static_cast<std::size_t>(outcome.weights));
  test::once_on_ranks(1, [&](Group& world) {
    test::ToyEngine<test::ExactFp32>{world, {}}.for_each_weight(
        [&](Index i, float value) { weights[i] = value; });
  });
  std::vector<double> uses;
  std::vector<double> decay;
  for (auto const model = test::toy_model(); auto const& tensor : model.tensors()) {
    uses.insert(uses.end(), tensor.shape.numel(), tensor.name.starts_with("h.") ? 1 : 2);
    decay.insert(decay.end(), tensor.shape.numel(), tensor.shape.ndim() >= 2 ? 0.1 : 0);
  }
  double const rates[toy_steps] = {0.005, 0.01, 0.01, 0.001 + 0.009 * (1 + std::sqrt(0.5)) / 2};
  std::vector<double> mean(weights.size());
  std::vector<double> square(weights.size());
  for (Index step = 0; step < toy_steps; ++step) {
    std::vector<double> gradient(weights.size());
    double norm = 0;
    for (Index i = 0; i < outcome.weights; ++i) {
      double total = 0;
      for (int m = 0; m < toy_micro_batches; ++m) {
        gradient[i] += test::toy_weight(m) * uses[i] * (weights[i] / 2 + test::toy_data(m, i));
        total += test::toy_weight(m);
      }
      gradient[i] /= total;
      norm = std::hypot(norm, gradient[i]);
    }
    outcome.values[outcome.weights + 2 * step] = norm;
    outcome.values[outcome.weights + 2 * step + 1] = weights[0];
    for (Index i = 0; i < outcome.weights; ++i) {
      double const clipped = gradient[i] * std::min(1.0, 3 / (norm + 1e-6));
      mean[i] = 0.9 * mean[i] + 0.1 * clipped;
      square[i] = 0.999 * square[i] + 0.001 * clipped * clipped;
      weights[i] = weights[i] * (1 - rates[step] * decay[i]) -
                   rates[step] * mean[i] / (1 - std::pow(0.9, step + 1)) /
                       (std::sqrt(square[i] / (1 - std::pow(0.999, step + 1))) + 1e-8);
    }
  }
  return outcome;
}

/// Adam turns a rounding error in a gradient near zero into a whole step, so `outliers` of the
/// weights may miss.
template <class Precision>
void check_close(Group const& world, sl::Strategy strategy, Outcome const& expected,
                 double tolerance, int outliers) {
  int misses = 0;
  train<Precision>(world, {.strategy = strategy}, [&](Index i, double value) {
    bool const is_close =
        std::abs(value - expected.values[i]) <= tolerance * (0.1 + std::abs(value));
    if (i >= expected.weights) CHECK(is_close);
    misses += is_close ? 0 : 1;
  });
  CHECK(misses <= outliers);
}

template <class Precision>
void check_same_bits_everywhere() {
  Outcome const alone;
  test::once_on_ranks(1, [&](Group& world) {
    train<Precision>(world, {}, [&](Index i, double value) { alone.values[i] = value; });
  });
  test::on_each_rank_count([&](Group& world) {
    auto const check = [&](sl::ShardingOptions const& options, bool dawdles = false) {
      int differences = 0;
      train<Precision>(
          world, options, [&](Index i, double value) { differences += value != alone.values[i]; },
          dawdles);
      return differences == 0;
    };
    CHECK(check({}, true));
    CHECK(check({.copying_gather = true}, true));
    CHECK(check({.forward_prefetch = false,
                 .backward_prefetch = sl::BackwardPrefetch::off,
                 .limit_all_gathers = 1,
                 .copying_gather = true}));
    CHECK(check({.strategy = sl::Strategy::shard_grad_op, .copying_gather = true}));
    CHECK(check({.strategy = sl::Strategy::no_shard, .limit_all_gathers = 3}));
  });
}

}  // namespace

TEST_CASE("training follows a plain double-precision loop") {
  Outcome const expected = train_plainly();
  test::on_each_rank_count([&](Group& world) {
    for (auto const strategy :
         {sl::Strategy::full_shard, sl::Strategy::shard_grad_op, sl::Strategy::no_shard}) {
      CAPTURE(to_string(strategy));
      check_close<test::ExactFp32>(world, strategy, expected, 1e-4, 0);
      check_close<test::Bf16>(world, strategy, expected, 1e-2, 30);
    }
    check_close<sl::MixedPrecision<sl::fp16, sl::fp16, sl::Native>>(world, sl::Strategy::full_shard,
                                                                    expected, 1e-2, 10);
  });
}

TEST_CASE("fp32 training has the same bits on any ranks, strategy and schedule") {
  check_same_bits_everywhere<test::ExactFp32>();
}

TEST_CASE("bf16 training has the same bits on any ranks, strategy and schedule") {
  check_same_bits_everywhere<test::ExactBf16>();
}

TEST_CASE("a norm from before the last backward pass is refused") {
  test::once_on_ranks(2, [](test::Group& world) {
    test::ToyEngine<test::Bf16> engine{world, {}};
    sl::measure(engine.adamw, world.stream());
    engine.backward(0, world.stream());
    test::check_throws<sl::UsageError>(
        [&] { sl::apply(engine.adamw, sl::NoClip{}, world.stream()); },
        {"after the last backward"});
  });
}

TEST_CASE("ranks that clip differently are found out, where calls are compared" *
          doctest::skip(test::Place::memory == sl::Memory::device)) {
  auto const body = [](test::Group& world) {
    test::ToyEngine<test::Bf16> engine{world, {}};
    sl::step(engine.adamw, sl::Clip<sl::L2>{1.0 + world.rank()}, world.stream());
  };
  test::check_throws<sl::MismatchError>([&] { test::once_on_ranks(2, body); },
                                        {"a clip to 1", "a clip to 2"});
}
