#pragma once

#include "common/exponential.hpp"
#include "lm/engine/device.hpp"

namespace lm {

/// The softmax of each row of `scale * scores`. Once `measure` has found each row's peak and sum,
/// any probability can be computed alone.
struct Softmax {
  float const* scores;
  float* peak;
  float* sum;
  int width;
  float scale = 1;
  /// The scores are square matrices, and what lies right of their diagonals has probability 0.
  bool is_causal = false;

  [[nodiscard]] SHARDLIB_INLINE auto masked(Index row) const {
    int const last = is_causal ? static_cast<int>(row % width) : width;
    return [in = scores + row * width, last](int column) {
      float const score = in[column];
      return column <= last ? score : float{Max::identity};
    };
  }

  [[nodiscard]] SHARDLIB_INLINE auto unnormalised(Index row) const {
    return [this, score = masked(row), top = peak[row]](int column) {
      return examples::exponential((score(column) - top) * scale);
    };
  }

  [[nodiscard]] SHARDLIB_INLINE auto probabilities(Index row) const {
    return [value = unnormalised(row), factor = 1 / sum[row]](int column) {
      return value(column) * factor;
    };
  }
};

struct SoftmaxPeak {
  Softmax softmax;

  SHARDLIB_INLINE auto operator()(Index row) const { return softmax.masked(row); }
  SHARDLIB_INLINE void finish(Index row, float peak) const { softmax.peak[row] = peak; }
};

struct SoftmaxSum {
  Softmax softmax;

  SHARDLIB_INLINE auto operator()(Index row) const { return softmax.unnormalised(row); }
  SHARDLIB_INLINE void finish(Index row, float sum) const { softmax.sum[row] = sum; }
};

template <class Device>
void measure(Device& device, Index rows, Softmax const& softmax) {
  device.template reduce_rows<Max>(rows, softmax.width, SoftmaxPeak{softmax});
  device.template reduce_rows<Sum>(rows, softmax.width, SoftmaxSum{softmax});
}

template <class T>
struct WriteProbabilities {
  Softmax softmax;
  T* output;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [probability = softmax.probabilities(row), out = output + row * softmax.width](
               int column) { out[column] = T(probability(column)); };
  }
};

/// The mean of a row's gradients, weighted by its probabilities.
struct ExpectedGradient {
  Softmax softmax;
  float const* gradient;
  float* expected;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [probability = softmax.probabilities(row), in = gradient + row * softmax.width](
               int column) { return probability(column) * in[column]; };
  }
  SHARDLIB_INLINE void finish(Index row, float sum) const { expected[row] = sum; }
};

template <class T>
struct SoftmaxBackward {
  ExpectedGradient of;
  T* score_gradient;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, probability = of.softmax.probabilities(row), expected = of.expected[row],
            at = row * of.softmax.width](int column) {
      float const excess = of.gradient[at + column] - expected;
      score_gradient[at + column] = T(of.softmax.scale * probability(column) * excess);
    };
  }
};

template <class Device, class T>
void softmax_backward(Device& device, Index rows, SoftmaxBackward<T> const& backward) {
  device.template reduce_rows<Sum>(rows, backward.of.softmax.width, backward.of);
  device.map(rows, backward.of.softmax.width, backward);
}

}  // namespace lm
