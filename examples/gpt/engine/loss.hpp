#pragma once

#include <cmath>

#include "gpt/engine/embedding.hpp"
#include "lm/engine/softmax.hpp"

namespace lm::gpt {

/// The mean cross-entropy, reduced as a single row with a column for each target.
struct MeanLoss {
  Softmax softmax;
  Slot const* slots;
  Index targets;
  float* loss;

  SHARDLIB_INLINE auto operator()(Index /*only_row*/) const {
    return [this](int row) {
      float const logit = softmax.scores[Index{row} * softmax.pitch + slots[row].target];
      return ::logf(softmax.sum[row]) - (logit - softmax.peak[row]);
    };
  }
  SHARDLIB_INLINE void finish(Index /*only_row*/, float sum) const {
    *loss = sum / static_cast<float>(targets);
  }
};

template <class T>
struct LossBackward {
  Softmax softmax;
  Slot const* slots;
  Index targets;
  /// Null for 1.
  float const* scale;
  T* logit_gradient;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [probability = softmax.probabilities(row), target = slots[row].target,
            share = (scale == nullptr ? 1 : *scale) / static_cast<float>(targets),
            out = logit_gradient + row * softmax.pitch](int column) {
      out[column] = T(share * (probability(column) - (column == target ? 1.F : 0.F)));
    };
  }
};

}  // namespace lm::gpt
