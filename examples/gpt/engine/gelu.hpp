#pragma once

#include "common/exponential.hpp"
#include "lm/engine/device.hpp"

namespace lm::gpt {

/// GPT-2's activation, x (1 + tanh u) / 2, written as x sigmoid(2u).
class Gelu {
 public:
  SHARDLIB_INLINE static float value(float x) { return x * gate(x); }

  SHARDLIB_INLINE static float slope(float x) {
    float const open = gate(x);
    return open + x * open * (1 - open) * (linear + 3 * cubic * x * x);
  }

 private:
  static constexpr float linear = 1.59576912F;  // 2 sqrt(2 / pi)
  static constexpr float cubic = linear * 0.044715F;

  SHARDLIB_INLINE static float gate(float x) {
    return 1 / (1 + examples::exponential(-x * (linear + cubic * x * x)));
  }
};

template <class T>
struct Activate {
  T const* input;
  T const* bias;
  T* output;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, at = row * width](int column) {
      output[at + column] = T(Gelu::value(input[at + column] + bias[column]));
    };
  }
};

template <class T>
struct ActivateBackward {
  T const* input;
  T const* bias;
  float const* output_gradient;
  T* input_gradient;
  int width;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [this, at = row * width](int column) {
      float const slope = Gelu::slope(input[at + column] + bias[column]);
      input_gradient[at + column] = T(slope * output_gradient[at + column]);
    };
  }
};

}  // namespace lm::gpt
