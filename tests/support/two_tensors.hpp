#pragma once

#include <vector>

#include "../../examples/lion.hpp"
#include "support/toy_engine.hpp"

// A problem that a plain loop can follow: a matrix and a bias, whose gradients depend on the
// weights.

namespace test {

inline constexpr Index matrix_rows = 13;
inline constexpr Index matrix_columns = 11;
inline constexpr Index matrix_size = matrix_rows * matrix_columns;
inline constexpr Index both_sizes = matrix_size + 71;

/// The mean gradient of an element. The bias's elements are numbered after the matrix's.
SHARDLIB_HOST_DEVICE inline float plain_gradient(float weight, Index step, Index element) {
  return weight / 4 + toy_data(step, element);
}

struct WritePlainGradient {
  float const* weights;
  float* gradient;
  Index step;
  Index start;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    gradient[i] = plain_gradient(weights[i], step, start + i);
  }
};

struct TwoTensors {
  static sl::Model<> model(std::string const& prefix) {
    sl::Model made;
    made.add(prefix + "matrix", {matrix_rows, matrix_columns}, sl::init::Normal{0, 0.5});
    made.add(prefix + "bias", {both_sizes - matrix_size}, sl::init::Uniform{-1, 1});
    return made;
  }

  explicit TwoTensors(Group const& group, std::string const& prefix = "",
                      sl::ShardingOptions const& options = {})
      : world{group}, fsdp{group, model(prefix), sl::wrap::None{}, options} {}

  /// Within a backward pass that has begun.
  void write_gradients(Index step) {
    fsdp.backward({}, world.stream(), [&](auto weights, auto gradients) {
      for (auto const& entry : weights.layout().entries()) {
        sl::for_each(world.stream(), entry.range.size(),
                     WritePlainGradient{weights[entry.id].data(), gradients[entry.id].data(), step,
                                        entry.id.index == 0 ? 0 : matrix_size});
      }
    });
  }

  /// One micro-batch of weight 3, on rank 0.
  void backward(Index step) {
    if (world.rank() != 0) return fsdp.idle(sl::Pass::backward, world.stream());
    fsdp.begin_backward_pass({.weight = 3}, world.stream());
    write_gradients(step);
  }

  /// Collective. The whole matrix, and then the bias.
  std::vector<float> weights() {
    std::vector<float> all;
    fsdp.forward({}, world.stream(), [&](auto held) {
      for (auto const& entry : held.layout().entries()) {
        auto const values = download(world, held[entry.id].data(), entry.range.size());
        all.insert(all.end(), values.begin(), values.end());
      }
    });
    return all;
  }

  Group world;
  sl::FullySharded<ExactFp32, Place> fsdp;
};

inline std::vector<double> plain_gradients(std::vector<double> const& weights, Index step) {
  std::vector<double> gradients;
  for (double const weight : weights)
    gradients.push_back(weight / 4 + toy_data(step, std::ssize(gradients)));
  return gradients;
}

inline double largest_difference(std::vector<float> const& found,
                                 std::vector<double> const& expected) {
  double largest = found.size() == expected.size() ? 0 : 1e9;
  for (std::size_t i = 0; i < std::min(found.size(), expected.size()); ++i) {
    double const difference = std::abs(found[i] - expected[i]);
    if (!(difference <= largest)) largest = difference;
  }
  return largest;
}

/// Lion in double precision. The bias does not decay.
struct PlainLion {
  void update(std::vector<double> const& gradients, double rate, double decay) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      double const blend = 0.9 * mean[i] + 0.1 * gradients[i];
      weights[i] *= 1 - rate * (std::cmp_less(i, matrix_size) ? decay : 0);
      weights[i] -= blend > 0 ? rate : blend < 0 ? -rate : 0;
      mean[i] = 0.99 * mean[i] + 0.01 * gradients[i];
    }
  }

  std::vector<double> weights;
  std::vector<double> mean = std::vector<double>(both_sizes);
};

inline std::vector<double> widened(std::vector<float> const& values) {
  return {values.begin(), values.end()};
}

}  // namespace test
