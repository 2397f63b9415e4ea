#pragma once

#include <cmath>

#include "lm/engine/device.hpp"

namespace lm::llama {

/// Rows of `width` columns, of which each token has `per_token` side by side: its part of the
/// residual stream, or some of its heads.
struct TokenRows {
  Index tokens;
  Index per_token;
  /// From one token to the next.
  Index stride;
  int width;

  [[nodiscard]] Index count() const { return tokens * per_token; }
  [[nodiscard]] SHARDLIB_INLINE Index offset(Index row) const {
    auto const [token, part] = divide(row, per_token);
    return token * stride + part * width;
  }
};

/// A norm's input, and what its forward pass finds out about each row. Its output and the gradients
/// lie as the input does.
struct NormState {
  TokenRows rows;
  float const* input;
  float* inverse_root;

  [[nodiscard]] SHARDLIB_INLINE auto normalised(Index row) const {
    return [in = input + rows.offset(row), scale = inverse_root[row]](int column) {
      return in[column] * scale;
    };
  }
};

struct RootMeanSquare {
  NormState state;
  float epsilon;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return
        [in = state.input + state.rows.offset(row)](int column) { return in[column] * in[column]; };
  }
  SHARDLIB_INLINE void finish(Index row, float sum) const {
    state.inverse_root[row] = 1 / ::sqrtf(sum / static_cast<float>(state.rows.width) + epsilon);
  }
};

template <class T, class Out>
struct Normalise {
  NormState state;
  T const* weight;
  Out* output;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, in = state.normalised(row), out = output + state.rows.offset(row)](int column) {
      out[column] = Out(weight[column] * in(column));
    };
  }
};

template <class Device, class T, class Out>
void rms_norm(Device& device, NormState const& state, T const* weight, float epsilon, Out* output) {
  TokenRows const& rows = state.rows;
  device.template reduce_rows<Sum>(rows.count(), rows.width, RootMeanSquare{state, epsilon});
  device.map(rows.count(), rows.width, Normalise<T, Out>{state, weight, output});
}

struct NormWeightGradient {
  NormState state;
  float const* output_gradient;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = state.normalised(row), gradient = output_gradient + state.rows.offset(row)](
               int column) { return gradient[column] * in(column); };
  }
};

/// Turns the gradient of a norm's output into that of its input, in place. Normalising removes a
/// row's stretch, so its share is taken out.
template <class T>
struct NormBackward {
  NormState state;
  T const* weight;
  float* gradient;
  float* stretch;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, in = state.normalised(row), row_stretch = stretch[row],
            scale = state.inverse_root[row], out = gradient + state.rows.offset(row)](int column) {
      out[column] = scale * (out[column] * weight[column] - row_stretch * in(column));
    };
  }
};

template <class T>
struct NormStretch {
  NormBackward<T> norm;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, in = norm.state.normalised(row),
            gradient = norm.gradient + norm.state.rows.offset(row)](int column) {
      return gradient[column] * norm.weight[column] * in(column);
    };
  }
  SHARDLIB_INLINE void finish(Index row, float sum) const {
    norm.stretch[row] = sum / static_cast<float>(norm.state.rows.width);
  }
};

template <class Device, class T>
void rms_norm_backward(Device& device, NormBackward<T> const& norm, float* weight_gradient) {
  TokenRows const& rows = norm.state.rows;
  device.sum_columns(rows.count(), rows.width, NormWeightGradient{norm.state, norm.gradient},
                     weight_gradient);
  device.template reduce_rows<Sum>(rows.count(), rows.width, NormStretch<T>{norm});
  device.map(rows.count(), rows.width, norm);
}

}  // namespace lm::llama
