#pragma once

#include "gpt/engine/activations.hpp"
#include "gpt/engine/heads.hpp"
#include "gpt/engine/pointwise.hpp"
#include "gpt/engine/softmax.hpp"

namespace gpt {

/// One block's causal self-attention, between its two linear layers.
template <class Device, class T>
class Attention {
 public:
  Attention(Device& device, Activations<T> const& memory, int layer, HeadLayout const& layout,
            float scale, Dropout const& dropout)
      : device_{device},
        memory_{memory},
        kept_{memory.blocks[layer]},
        layout_{layout},
        softmax_{memory.scores, kept_.score_peak, kept_.score_sum, positions(), scale, true},
        dropout_{dropout} {}

  /// From the queries, keys and values in `product`, to the block's `attended`.
  void forward() const {
    split(3, kept_.queries_keys_values);
    compute_scores();
    measure(device_, rows(), softmax_);
    multiply(device_, compute_probabilities(), kept(values), memory_.product);
    merge(1, kept_.attended);
  }

  /// From the gradient of `attended` in `product`, to that of the three parts in `operand`.
  void backward() const {
    split(1, memory_.operand);
    Matrix<T> const attended_gradient = per_head(memory_.operand, layout_.head_width);
    compute_scores();
    multiply(device_, compute_probabilities().transposed(), attended_gradient, gradient_of(values));

    multiply(device_, attended_gradient, kept(values).transposed(), memory_.probability_gradient);
    drop(device_, dropout_, memory_.probability_gradient, rows(), positions());
    ExpectedGradient const expected{softmax_, memory_.probability_gradient, memory_.row_values};
    softmax_backward(device_, rows(), SoftmaxBackward<T>{expected, memory_.probabilities});

    Matrix<T> const score_gradient = per_head(memory_.probabilities, positions());
    multiply(device_, score_gradient, kept(keys), gradient_of(queries));
    multiply(device_, score_gradient.transposed(), kept(queries), gradient_of(keys));
    merge(3, memory_.operand);
  }

 private:
  enum Part { queries, keys, values };

  [[nodiscard]] int positions() const { return static_cast<int>(layout_.positions); }
  [[nodiscard]] Index rows() const { return layout_.samples * layout_.heads * layout_.positions; }
  [[nodiscard]] Index offset(Part part) const { return rows() * layout_.head_width * part; }
  [[nodiscard]] float* gradient_of(Part part) const { return memory_.product + offset(part); }

  [[nodiscard]] Matrix<T> per_head(T const* data, Index columns) const {
    return {data, layout_.positions, columns, layout_.samples * layout_.heads};
  }

  [[nodiscard]] Matrix<T> kept(Part part) const {
    return per_head(kept_.queries_keys_values + offset(part), layout_.head_width);
  }

  void compute_scores() const {
    multiply(device_, kept(queries), kept(keys).transposed(), memory_.scores);
  }

  [[nodiscard]] Matrix<T> compute_probabilities() const {
    device_.map(rows(), positions(), WriteProbabilities<T>{softmax_, memory_.probabilities});
    drop(device_, dropout_, memory_.probabilities, rows(), positions());
    return per_head(memory_.probabilities, positions());
  }

  void split(Index parts, T* to) const {
    device_.map(parts * rows(), layout_.head_width,
                SplitHeads<T>{layout_, parts, memory_.product, to});
  }

  void merge(Index parts, T* to) const {
    device_.map(parts * rows(), layout_.head_width,
                MergeHeads<T>{layout_, parts, memory_.product, to});
  }

  Device& device_;
  Activations<T> const& memory_;
  BlockActivations<T> const& kept_;
  HeadLayout layout_;
  Softmax softmax_;
  Dropout dropout_;
};

}  // namespace gpt
