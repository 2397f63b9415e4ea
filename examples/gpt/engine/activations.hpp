#pragma once

#include <algorithm>
#include <vector>

#include "gpt/engine/embedding.hpp"
#include "gpt/engine/layer_norm.hpp"
#include "gpt/model/config.hpp"
#include "lm/engine/memory.hpp"

namespace lm::gpt {

/// What a layer norm keeps. Its input is a point of the residual stream, which is fp32.
template <class T>
struct NormActivations {
  NormActivations() = default;
  NormActivations(Arena& arena, Index rows, int width)
      : state{arena.take<float>(rows * width), arena.take<float>(rows), arena.take<float>(rows),
              width},
        output{arena.take<T>(rows * width)} {}

  NormState state{};
  T* output = nullptr;
};

/// What a block keeps for its backward pass.
template <class T>
struct BlockActivations {
  BlockActivations(Arena& arena, Config const& config, Index rows)
      : attention_norm{arena, rows, config.width},
        attention{arena, rows, config.heads, config.heads, config.head_width()},
        perceptron_norm{arena, rows, config.width},
        inner{arena.take<T>(rows * config.inner_width)},
        activated{arena.take<T>(rows * config.inner_width)} {}

  NormActivations<T> attention_norm;
  AttentionActivations<T> attention;
  NormActivations<T> perceptron_norm;
  /// Before the bias.
  T* inner;
  T* activated;
};

/// All the memory of a forward and a backward pass over `rows` tokens.
template <class T>
struct Activations {
  /// Each row of logits starts on a multiple of `alignment` elements.
  Activations(Arena& arena, Config const& config, Index rows, Index positions, int alignment)
      : scratch{arena, rows, std::max(3 * config.width, config.inner_width), config.heads,
                positions},
        logit_pitch{sl::detail::round_up(config.vocabulary, alignment)} {
    slots = arena.take<Slot>(rows);
    for (int layer = 0; layer < config.layers; ++layer) blocks.emplace_back(arena, config, rows);
    final_norm = {arena, rows, config.width};
    logits = arena.take<float>(rows * logit_pitch);
    logit_peak = arena.take<float>(rows);
    logit_sum = arena.take<float>(rows);
    loss = arena.take<float>(1);
    logit_gradient = arena.take<T>(rows * logit_pitch);
    residual_gradient = arena.take<float>(rows * config.width);
  }

  Scratch<T> scratch;
  int logit_pitch;
  Slot* slots;
  std::vector<BlockActivations<T>> blocks;
  NormActivations<T> final_norm;
  float* logits;
  float* logit_peak;
  float* logit_sum;
  float* loss;
  T* logit_gradient;
  float* residual_gradient;
};

}  // namespace lm::gpt
