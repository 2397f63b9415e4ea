#pragma once

#include <cmath>

#include "lm/engine/pointwise.hpp"

namespace lm::gpt {

/// A layer norm's input, and what its forward pass finds out about each row.
struct NormState {
  float* input;
  float* mean;
  float* inverse_deviation;
  int width;

  [[nodiscard]] SHARDLIB_INLINE auto normalised(Index row) const {
    return [in = input + row * width, centre = mean[row],
            scale = inverse_deviation[row]](int column) { return (in[column] - centre) * scale; };
  }
};

struct RowMean : Read<float> {
  float* mean;

  SHARDLIB_INLINE void finish(Index row, float sum) const {
    mean[row] = sum / static_cast<float>(width);
  }
};

struct RowDeviation {
  NormState state;
  float epsilon;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = state.input + row * state.width, centre = state.mean[row]](int column) {
      return (in[column] - centre) * (in[column] - centre);
    };
  }
  SHARDLIB_INLINE void finish(Index row, float sum) const {
    state.inverse_deviation[row] = 1 / ::sqrtf(sum / static_cast<float>(state.width) + epsilon);
  }
};

template <class T>
struct Normalise {
  NormState state;
  T const* weight;
  T const* bias;
  T* output;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, in = state.normalised(row), out = output + row * state.width](int column) {
      out[column] = T(in(column)*weight[column] + bias[column]);
    };
  }
};

template <class Device, class T>
void layer_norm(Device& device, Index rows, Normalise<T> const& norm, float epsilon) {
  NormState const& state = norm.state;
  device.template reduce_rows<Sum>(rows, state.width,
                                   RowMean{{state.input, state.width}, state.mean});
  device.template reduce_rows<Sum>(rows, state.width, RowDeviation{state, epsilon});
  device.map(rows, state.width, norm);
}

struct NormWeightGradient {
  NormState state;
  float const* output_gradient;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = state.normalised(row), gradient = output_gradient + row * state.width](
               int column) { return in(column)*gradient[column]; };
  }
};

/// Adds the gradient of a norm's input to that of the residual stream. Normalising removes a row's
/// shift and stretch, so their shares are taken out of the gradient.
template <class T>
struct NormBackward {
  NormState state;
  T const* weight;
  float const* output_gradient;
  float* shift;
  float* stretch;
  float* residual_gradient;

  [[nodiscard]] SHARDLIB_INLINE auto weighted(Index row) const {
    return [this, gradient = output_gradient + row * state.width](int column) {
      return gradient[column] * weight[column];
    };
  }

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = state.normalised(row), gradient = weighted(row), row_shift = shift[row],
            row_stretch = stretch[row], scale = state.inverse_deviation[row],
            out = residual_gradient + row * state.width](int column) {
      out[column] += scale * (gradient(column) - row_shift - in(column)*row_stretch);
    };
  }
};

template <class T>
struct NormShift {
  NormBackward<T> norm;

  SHARDLIB_INLINE auto operator()(Index row) const { return norm.weighted(row); }
  SHARDLIB_INLINE void finish(Index row, float sum) const {
    norm.shift[row] = sum / static_cast<float>(norm.state.width);
  }
};

template <class T>
struct NormStretch {
  NormBackward<T> norm;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = norm.state.normalised(row), gradient = norm.weighted(row)](int column) {
      return in(column)*gradient(column);
    };
  }
  SHARDLIB_INLINE void finish(Index row, float sum) const {
    norm.stretch[row] = sum / static_cast<float>(norm.state.width);
  }
};

template <class Device, class T>
void layer_norm_backward(Device& device, Index rows, NormBackward<T> const& norm,
                         T* weight_gradient, T* bias_gradient) {
  int const width = norm.state.width;
  device.sum_columns(rows, width, NormWeightGradient{norm.state, norm.output_gradient},
                     weight_gradient);
  device.sum_columns(rows, width, Read<float>{norm.output_gradient, width}, bias_gradient);
  device.template reduce_rows<Sum>(rows, width, NormShift<T>{norm});
  device.template reduce_rows<Sum>(rows, width, NormStretch<T>{norm});
  device.map(rows, width, norm);
}

}  // namespace lm::gpt
