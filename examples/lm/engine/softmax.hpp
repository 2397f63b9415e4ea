#pragma once

#include "common/exponential.hpp"
#include "lm/engine/device.hpp"

namespace lm {

/// The softmax of each row of `scale * scores`. Once `measure` has found each row's peak and sum,
/// any probability can be computed alone.
struct Softmax {
  float* scores;
  float* peak;
  float* sum;
  int width;
  float scale = 1;
  /// The scores are square matrices, and what lies right of their diagonals has probability 0.
  bool is_causal = false;
  /// From one row to the next, in every array of this shape.
  int pitch = width;

  [[nodiscard]] SHARDLIB_INLINE int live_columns(Index row) const {
    return is_causal ? static_cast<int>(divide(row, width).remainder) + 1 : width;
  }

  template <class T>
  [[nodiscard]] auto zeros(T* values, Index row) const {
    return [out = values + row * pitch](int column) { out[column] = T(0.F); };
  }

  [[nodiscard]] SHARDLIB_INLINE auto masked(Index row) const {
    // With integers GCC would cut the loop in two there, and leave the ends of both scalar.
    return [in = scores + row * pitch, live = static_cast<float>(live_columns(row))](int column) {
      float const score = in[column];
      return static_cast<float>(column) < live ? score : float{Max::identity};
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

struct SoftmaxPeak : Softmax {
  SHARDLIB_INLINE auto operator()(Index row) const { return masked(row); }
  SHARDLIB_INLINE void finish(Index row, float largest) const { peak[row] = largest; }
};

struct SoftmaxSum : Softmax {
  SHARDLIB_INLINE auto operator()(Index row) const { return unnormalised(row); }
  SHARDLIB_INLINE void finish(Index row, float total) const { sum[row] = total; }
};

template <class Device>
void measure(Device& device, Index rows, Softmax const& softmax) {
  device.template reduce_rows<Max>(rows, softmax.width, SoftmaxPeak{softmax});
  device.template reduce_rows<Sum>(rows, softmax.width, SoftmaxSum{softmax});
}

/// They also replace the scores, unrounded, for the two formulas below.
template <class T>
struct WriteProbabilities : Softmax {
  T* output;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [probability = probabilities(row), exact = scores + row * pitch,
            out = output + row * pitch](int column) {
      float const value = probability(column);
      exact[column] = value;
      out[column] = T(value);
    };
  }
  [[nodiscard]] auto blank(Index row) const { return zeros(output, row); }
};

/// The mean of a row's gradients, weighted by its probabilities.
struct ExpectedGradient : Softmax {
  float const* gradient;
  float* expected;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [probability = scores + row * pitch, in = gradient + row * pitch](int column) {
      return probability[column] * in[column];
    };
  }
  SHARDLIB_INLINE void finish(Index row, float total) const { expected[row] = total; }
};

template <class T>
struct SoftmaxBackward : ExpectedGradient {
  T* score_gradient;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, mean = expected[row], at = row * pitch](int column) {
      float const excess = gradient[at + column] - mean;
      score_gradient[at + column] = T(scale * scores[at + column] * excess);
    };
  }
  [[nodiscard]] auto blank(Index row) const { return zeros(score_gradient, row); }
};

template <class Device, class T>
void softmax_backward(Device& device, Index rows, ExpectedGradient const& expected,
                      T* score_gradient) {
  device.template reduce_rows<Sum>(rows, expected.width, expected);
  device.map(rows, expected.width, SoftmaxBackward<T>{expected, score_gradient});
}

}  // namespace lm
