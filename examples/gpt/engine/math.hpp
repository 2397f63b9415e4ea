#pragma once

#include <shardlib/core/config.hpp>

#include "common/exponential.hpp"

namespace gpt {

using examples::exponential;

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
    return 1 / (1 + exponential(-x * (linear + cubic * x * x)));
  }
};

}  // namespace gpt
