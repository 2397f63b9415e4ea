#include <shardlib/optim/muon.hpp>
#include <shardlib/tensor/parameter_list.hpp>
#include <shardlib/tensor/spec.hpp>

#include <cmath>
#include <numeric>

#include "support/plain_product.hpp"
#include "support/toy_engine.hpp"

namespace {

using test::Group;
using test::Index;
using test::multiply_plainly;

/// X <- a X + b (X X') X + c (X X')^2 X, five times, on a matrix of norm 1.
std::vector<double> orthogonalised(std::vector<double> x, std::size_t columns) {
  auto const gram_times = [&](std::vector<double> const& y) {
    std::vector<double> out(x.size());
    for (std::size_t i = 0; i < x.size(); i += columns) {
      for (std::size_t j = 0; j < x.size(); j += columns) {
        double const dot = std::inner_product(&x[i], &x[i] + columns, &x[j], 0.0);
        for (std::size_t k = 0; k < columns; ++k) out[i + k] += dot * y[j + k];
      }
    }
    return out;
  };
  double const norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
  for (double& value : x) value /= norm;
  for (int step = 0; step < 5; ++step) {
    auto const once = gram_times(x);
    auto const twice = gram_times(once);
    for (std::size_t i = 0; i < x.size(); ++i)
      x[i] = 3.4445 * x[i] - 4.775 * once[i] + 2.0315 * twice[i];
  }
  return x;
}

float muon_gradient(Index step, std::size_t tensor, Index i) {
  return sl::RandomKey{static_cast<std::uint64_t>(step), std::to_string(tensor)}.normal(i);
}

/// Two updates of zeros, at a rate of 0.1, with a decay of 0.5 and Nesterov's momentum of 0.9.
std::vector<double> muon_reference(sl::Shape const& shape, std::size_t tensor) {
  auto const size = static_cast<std::size_t>(shape.numel());
  std::vector<double> weights(size), momentum(size), direction(size);
  double const rate = 0.1 * std::sqrt(std::max(1.0, double(shape[0]) / double(shape[1])));
  for (Index const step : {0, 2}) {
    for (std::size_t i = 0; i < size; ++i) {
      double const gradient = muon_gradient(step, tensor, Index(i));
      momentum[i] = 0.9 * momentum[i] + 0.1 * gradient;
      direction[i] = 0.9 * momentum[i] + 0.1 * gradient;
    }
    direction = orthogonalised(direction, std::size_t(shape[1]));
    for (std::size_t i = 0; i < size; ++i)
      weights[i] = weights[i] * (1 - 0.1 * 0.5) - rate * direction[i];
  }
  return weights;
}

}  // namespace

TEST_CASE(
    "Muon follows its definition, however the matrices are sharded, and sits out a skipped step") {
  sl::Model model;
  for (sl::Shape const& shape : {sl::Shape{31, 9}, {5, 43}, {13, 13}, {1, 7}, {3, 2}}) {
    model.add(to_string(shape), shape, sl::init::Zeros{});
  }
  auto const check = [&](Group& world, sl::Strategy strategy) {
    sl::FullySharded<test::ExactFp32, test::Place> fsdp{
        world, model, sl::wrap::None{}, {.strategy = strategy}};
    sl::Muon muon{fsdp, multiply_plainly, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.5}};
    for (Index step = 0; step < 3; ++step) {
      fsdp.backward({}, world.stream(), [&](auto /*weights*/, auto gradients) {
        for (auto const& entry : gradients.layout().entries()) {
          std::vector<float> values;
          for (Index i = 0; i < entry.range.size(); ++i)
            values.push_back(step == 1 ? NAN : muon_gradient(step, entry.id.index, i));
          test::upload(world, gradients[entry.id].data(), values);
        }
      });
      CHECK(sl::step(muon, sl::NoClip{}, world.stream()).read().skipped == (step == 1));
    }
    fsdp.forward({}, world.stream(), [&](auto weights) {
      for (auto const& entry : weights.layout().entries()) {
        auto const near = [](double a, double b) { return std::abs(a - b) < 2e-5; };
        CHECK(std::ranges::equal(test::download(world, weights[entry.id]),
                                 muon_reference(entry.info.shape, entry.id.index), near));
      }
    });
  };
  test::on_each_rank_count([&](Group& world) { check(world, sl::Strategy::full_shard); });
  test::once_on_ranks(3, [&](Group& world) { check(world, sl::Strategy::no_shard); });
}

TEST_CASE("Muon takes a matrix that is cut by columns") {
  test::on_ranks(3, [](Group& world) {
    sl::Shape const shape{5, 43};
    sl::Box const box = sl::ChunkSpec{1}.boxes(shape, world.rank(), world.size())[0];
    std::vector<float> values(static_cast<std::size_t>(box.numel()));
    auto const weights = test::upload(world, values);
    auto const gradients = test::upload(world, values);
    sl::ParameterList list{world};
    list.add("matrix", shape, weights.data(), gradients.data(), {.box = box});
    sl::Muon muon{list, multiply_plainly, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.5}};
    for (Index const step : {0, 2}) {
      for (Index i = 0; i < box.numel(); ++i)
        values[i] = muon_gradient(step, 0, box.global_index(shape, i));
      test::upload(world, gradients.data(), values);
      sl::step(muon, sl::NoClip{}, world.stream());
    }
    std::vector<double> const expected = muon_reference(shape, 0);
    values = test::download(world, weights);
    for (Index i = 0; i < box.numel(); ++i)
      CHECK(std::abs(values[i] - expected[box.global_index(shape, i)]) < 2e-5);
  });
}

TEST_CASE("Muon refuses what is not a matrix") {
  test::once_on_ranks(2, [](Group& world) {
    test::ToyEngine<test::ExactFp32> toy{world, {}};
    test::check_throws<sl::UsageError>([&] { sl::Muon{toy.fsdp, multiply_plainly}; },
                                       {"'scalar' has the shape []", "`only`"});
  });
}
