#pragma once

#include "lm/engine/heads.hpp"
#include "lm/engine/memory.hpp"
#include "lm/engine/pointwise.hpp"
#include "lm/engine/softmax.hpp"

namespace lm {

/// One block's causal self-attention, between its two linear layers. The queries of the heads that
/// share a key form one tall matrix, so keys and values are never repeated.
template <class Device, class T>
class Attention {
 public:
  Attention(Device& device, Scratch<T> const& scratch, AttentionActivations<T> const& kept,
            HeadLayout const& layout, float scale, Dropout const& dropout)
      : device_{device},
        scratch_{scratch},
        kept_{kept},
        layout_{layout},
        softmax_{scratch.scores, kept.score_peak, kept.score_sum, positions(), scale, true},
        dropout_{dropout} {}

  /// From the queries, keys and values in `product`, to `attended`.
  void forward() const {
    split(layout_.all_heads(), kept_.queries_keys_values);
    compute_scores();
    measure(device_, rows(), softmax_);
    multiply(device_, compute_probabilities(), kept(values), scratch_.product);
    merge(layout_.heads, kept_.attended);
  }

  /// From the gradient of `attended` in `product`, to that of the three parts, which may go to
  /// `operand`.
  template <class Out>
  void backward(Out* gradient) const {
    split(layout_.heads, scratch_.operand);
    Matrix<T> const attended_gradient = per_group(scratch_.operand, layout_.head_width);
    compute_scores();
    multiply(device_, compute_probabilities().transposed(), attended_gradient, gradient_of(values));

    multiply(device_, attended_gradient, kept(values).transposed(), scratch_.probability_gradient);
    drop(device_, dropout_, scratch_.probability_gradient, rows(), positions());
    ExpectedGradient const expected{softmax_, scratch_.probability_gradient, scratch_.row_values};
    softmax_backward(device_, rows(), expected, scratch_.probabilities);

    Matrix<T> const score_gradient = per_group(scratch_.probabilities, positions());
    multiply(device_, score_gradient, kept(keys), gradient_of(queries));
    multiply(device_, score_gradient.transposed(), kept(queries), gradient_of(keys));
    merge(layout_.all_heads(), gradient);
  }

 private:
  enum Part { queries, keys, values };

  [[nodiscard]] int positions() const { return static_cast<int>(layout_.positions); }
  [[nodiscard]] Index tokens() const { return layout_.samples * layout_.positions; }
  [[nodiscard]] Index rows() const { return tokens() * layout_.heads; }
  [[nodiscard]] Index groups() const { return layout_.samples * layout_.kv_heads; }
  [[nodiscard]] float* gradient_of(Part part) const { return scratch_.product + offset(part); }

  [[nodiscard]] Index offset(Part part) const {
    Index const earlier_heads = part == queries ? 0 : layout_.heads + (part - 1) * layout_.kv_heads;
    return tokens() * earlier_heads * layout_.head_width;
  }

  /// A row for each query.
  [[nodiscard]] Matrix<T> per_group(T const* data, Index columns) const {
    return {data, layout_.heads / layout_.kv_heads * layout_.positions, columns, groups()};
  }

  [[nodiscard]] Matrix<T> kept(Part part) const {
    T const* const data = kept_.queries_keys_values + offset(part);
    if (part == queries) return per_group(data, layout_.head_width);
    return {data, layout_.positions, layout_.head_width, groups()};
  }

  void compute_scores() const {
    multiply(device_, kept(queries), kept(keys).transposed(), scratch_.scores);
  }

  [[nodiscard]] Matrix<T> compute_probabilities() const {
    device_.map(rows(), positions(), WriteProbabilities<T>{softmax_, scratch_.probabilities});
    drop(device_, dropout_, scratch_.probabilities, rows(), positions());
    return per_group(scratch_.probabilities, positions());
  }

  void split(Index token_rows, T* to) const {
    device_.map(tokens() * token_rows, layout_.head_width,
                SplitHeads<T>{layout_, token_rows, scratch_.product, to});
  }

  template <class Out>
  void merge(Index token_rows, Out* to) const {
    device_.map(tokens() * token_rows, layout_.head_width,
                MergeHeads<Out>{layout_, token_rows, scratch_.product, to});
  }

  Device& device_;
  Scratch<T> const& scratch_;
  AttentionActivations<T> const& kept_;
  HeadLayout layout_;
  Softmax softmax_;
  Dropout dropout_;
};

}  // namespace lm
