#pragma once

#include "common/exponential.hpp"
#include "lm/engine/device.hpp"

// The perceptron's activation, g sigmoid(g) u. A row of its input has `width` gates g, and then as
// many values u.

namespace lm::llama {

SHARDLIB_INLINE float sigmoid(float x) { return 1 / (1 + examples::exponential(-x)); }

template <class T>
struct Gate {
  T const* input;
  T* output;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [gates = input + 2 * row * width, values = input + (2 * row + 1) * width,
            out = output + row * width](int column) {
      float const gate = gates[column];
      out[column] = T(gate * sigmoid(gate) * values[column]);
    };
  }
};

template <class T>
struct GateBackward {
  T const* input;
  float const* output_gradient;
  T* input_gradient;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, gates = 2 * row * width, values = (2 * row + 1) * width,
            gradient = output_gradient + row * width](int column) {
      float const gate = input[gates + column];
      float const open = sigmoid(gate);
      float const passed = gradient[column] * open;
      input_gradient[gates + column] = T(passed * input[values + column] * (1 + gate * (1 - open)));
      input_gradient[values + column] = T(passed * gate);
    };
  }
};

}  // namespace lm::llama
