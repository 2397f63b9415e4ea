#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "gpt/engine/batch.hpp"
#include "gpt/engine/layer_norm.hpp"
#include "gpt/model/config.hpp"

namespace gpt {

/// Cuts arrays from one allocation. Without one, it only counts the bytes.
class Arena {
 public:
  explicit Arena(std::byte* memory = nullptr) : memory_{memory} {}

  template <class T>
  T* take(Index count) {
    constexpr Index alignment = 256;
    std::byte* const start = memory_ == nullptr ? nullptr : memory_ + bytes_;
    bytes_ += (count * Index{sizeof(T)} + alignment - 1) / alignment * alignment;
    return reinterpret_cast<T*>(start);
  }

  [[nodiscard]] Index bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  Index bytes_ = 0;
};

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

/// What a block keeps for its backward pass. Attention's probabilities grow with the square of the
/// sequence, so they are computed again from each row's peak and sum.
template <class T>
struct BlockActivations {
  BlockActivations(Arena& arena, Config const& config, Index rows)
      : attention_norm{arena, rows, config.width},
        queries_keys_values{arena.take<T>(rows * 3 * config.width)},
        score_peak{arena.take<float>(rows * config.heads)},
        score_sum{arena.take<float>(rows * config.heads)},
        attended{arena.take<T>(rows * config.width)},
        perceptron_norm{arena, rows, config.width},
        inner{arena.take<T>(rows * config.inner_width)},
        activated{arena.take<T>(rows * config.inner_width)} {}

  NormActivations<T> attention_norm;
  T* queries_keys_values;
  float* score_peak;
  float* score_sum;
  T* attended;
  NormActivations<T> perceptron_norm;
  /// Before the bias.
  T* inner;
  T* activated;
};

/// All the memory of a forward and a backward pass over `rows` tokens.
template <class T>
struct Activations {
  Activations(Arena& arena, Config const& config, Index rows, Index positions) {
    Index const widest = std::max(3 * config.width, config.inner_width);
    Index const score_count = rows * config.heads * positions;
    slots = arena.take<Slot>(rows);
    for (int layer = 0; layer < config.layers; ++layer) blocks.emplace_back(arena, config, rows);
    final_norm = {arena, rows, config.width};
    logits = arena.take<float>(rows * config.vocabulary);
    logit_peak = arena.take<float>(rows);
    logit_sum = arena.take<float>(rows);
    loss = arena.take<float>(1);
    logit_gradient = arena.take<T>(rows * config.vocabulary);
    residual_gradient = arena.take<float>(rows * config.width);
    product = arena.take<float>(rows * widest);
    operand = arena.take<T>(rows * widest);
    scores = arena.take<float>(score_count);
    probabilities = arena.take<T>(score_count);
    probability_gradient = arena.take<float>(score_count);
    row_values = arena.take<float>(rows * std::max(2, config.heads));
  }

  Slot* slots;
  std::vector<BlockActivations<T>> blocks;
  NormActivations<T> final_norm;
  float* logits;
  float* logit_peak;
  float* logit_sum;
  float* loss;
  T* logit_gradient;
  float* residual_gradient;

  // Scratch space, which every layer reuses.
  /// The result of the latest matrix product.
  float* product;
  /// A gradient that is about to enter a matrix product.
  T* operand;
  float* scores;
  T* probabilities;
  float* probability_gradient;
  float* row_values;
};

}  // namespace gpt
