#pragma once

#include <shardlib/core/config.hpp>

#include <algorithm>
#include <cstddef>
#include <vector>

// The parts of an engine's memory that are the same for every model.

namespace lm {

using sl::Index;

constexpr Index round_up(Index value, Index step) { return (value + step - 1) / step * step; }

/// What, beside the model, decides how much memory a rank's passes need.
struct PassShape {
  /// The largest micro-batch.
  Index samples = 1;
  Index positions = 256;
  /// Among the ranks that work on one micro-batch together.
  int tensor_place = 0;
  int tensor_ranks = 1;
  bool sequence_parallel = false;
  /// How many grains the model is cut into, or 0.
  int grains = 0;
  /// How many ranks share out the experts.
  int expert_ranks = 1;
  /// For each stage of the model, how many micro-batches may await their backward pass at once.
  /// The stages of other ranks have 0.
  std::vector<int> slots{1};
  /// How many times the rows of even routing a rank's experts have room for. With 0, they have room
  /// for any routing.
  double expert_capacity = 0;
};

/// Where one stage keeps one micro-batch's activations, from its forward pass to its backward.
struct Slot {
  int stage = 0;
  int index = 0;
};

/// Cuts arrays from one allocation. Without one, it only counts the bytes.
class Arena {
 public:
  /// A product may choose its kernel by its arrays' alignment, so all have this one, in bytes.
  static constexpr Index alignment = 256;

  explicit Arena(std::byte* memory = nullptr) : memory_{memory} {}

  template <class T>
  T* take(Index count) {
    std::byte* const start = memory_ == nullptr ? nullptr : memory_ + bytes_;
    bytes_ += round_up(count * Index{sizeof(T)}, alignment);
    return reinterpret_cast<T*>(start);
  }

  [[nodiscard]] Index bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  Index bytes_ = 0;
};

/// What attention keeps for its backward pass. Its probabilities grow with the square of the
/// sequence, so they are computed again from each row's peak and sum.
template <class T>
struct AttentionActivations {
  AttentionActivations(Arena& arena, Index rows, Index heads, Index kv_heads, Index head_width)
      : queries_keys_values{arena.take<T>(rows * (heads + 2 * kv_heads) * head_width)},
        score_peak{arena.take<float>(rows * heads)},
        score_sum{arena.take<float>(rows * heads)},
        attended{arena.take<T>(rows * heads * head_width)} {}

  T* queries_keys_values;
  float* score_peak;
  float* score_sum;
  T* attended;
};

/// Space that every layer reuses. `widest` is the most columns that a linear layer has.
template <class T>
struct Scratch {
  Scratch(Arena& arena, Index rows, Index widest, Index heads, Index positions)
      : product{arena.take<float>(rows * widest)},
        operand{arena.take<T>(rows * widest)},
        scores{arena.take<float>(rows * heads * positions)},
        probabilities{arena.take<T>(rows * heads * positions)},
        probability_gradient{arena.take<float>(rows * heads * positions)},
        row_values{arena.take<float>(rows * std::max<Index>(2, heads))} {}

  /// The result of the latest matrix product.
  float* product;
  /// A gradient that is about to enter a matrix product.
  T* operand;
  float* scores;
  T* probabilities;
  float* probability_gradient;
  float* row_values;
};

}  // namespace lm
