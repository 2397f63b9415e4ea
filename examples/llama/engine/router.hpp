#pragma once

#include "common/exponential.hpp"
#include "lm/engine/batch.hpp"
#include "lm/engine/device.hpp"

namespace lm::llama {

/// Each token's `top_k` experts, the best first, and their weights.
struct Choices {
  Token* ids;
  float* weights;
  int top_k;
  int experts;

  [[nodiscard]] SHARDLIB_INLINE Choices of_token(Index row) const {
    return {ids + row * top_k, weights + row * top_k, top_k, experts};
  }

  /// Which of a token's first `count` choices an expert is, or `count` if none.
  [[nodiscard]] SHARDLIB_INLINE int find(int expert, int count) const {
    int choice = 0;
    while (choice < count && ids[choice] != expert) ++choice;
    return choice;
  }
};

/// Takes the softmax of a token's scores, keeps the top k, and scales those to a sum of 1. Of equal
/// scores the lowest id wins. A NaN gives valid ids and NaN weights, so that the step is skipped.
/// It is mapped over one column.
struct Choose {
  float const* scores;
  Choices choices;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [score = scores + row * choices.experts, own = choices.of_token(row)](int /*column*/) {
      for (int choice = 0; choice < own.top_k; ++choice) own.ids[choice] = best(score, own, choice);
      float const peak = score[own.ids[0]];
      float total = 0;
      for (int expert = 0; expert < own.experts; ++expert)
        total += examples::exponential(score[expert] - peak);
      float chosen = 0;
      for (int choice = 0; choice < own.top_k; ++choice) {
        own.weights[choice] = examples::exponential(score[own.ids[choice]] - peak) / total;
        chosen += own.weights[choice];
      }
      for (int choice = 0; choice < own.top_k; ++choice) own.weights[choice] /= chosen;
    };
  }

  /// Among the experts that are not `taken` yet.
  SHARDLIB_INLINE static int best(float const* score, Choices const& own, int taken) {
    int found = -1;
    for (int expert = 0; expert < own.experts; ++expert) {
      if ((found < 0 || score[expert] > score[found]) && own.find(expert, taken) == taken)
        found = expert;
    }
    return found;
  }
};

/// The weights are a softmax of the chosen scores alone, so the other scores have no gradient.
template <class T>
struct ChooseBackward {
  Choices choices;
  float const* weight_gradient;
  T* score_gradient;

  SHARDLIB_INLINE auto operator()(Index row) const {
    Choices const own = choices.of_token(row);
    float const* const gradient = weight_gradient + row * own.top_k;
    float expected = 0;
    for (int choice = 0; choice < own.top_k; ++choice)
      expected += own.weights[choice] * gradient[choice];
    return [own, gradient, expected, out = score_gradient + row * own.experts](int expert) {
      int const choice = own.find(expert, own.top_k);
      out[expert] =
          T(choice < own.top_k ? own.weights[choice] * (gradient[choice] - expected) : 0.F);
    };
  }
};

}  // namespace lm::llama
