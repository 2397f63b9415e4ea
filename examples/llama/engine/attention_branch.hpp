#pragma once

#include <cmath>

#include "llama/engine/linear.hpp"
#include "llama/engine/rotation.hpp"
#include "lm/engine/attention.hpp"

namespace lm::llama {

/// One block's attention with its two linear layers, a grain of heads at a time. Both passes return
/// the rank's own rows of their result.
template <class Device, class T>
class AttentionBranch {
 public:
  AttentionBranch(Context<Device, T>& context, int layer, Block const& block,
                  BlockActivations<T> const& kept, Weights<T> weights)
      : context_{context},
        device_{context.device},
        layer_{layer},
        block_{block},
        kept_{kept},
        weights_{weights} {}

  [[nodiscard]] float* forward() const {
    for (int k = 0; k < context_.grains(); ++k) {
      linear(device_, first_layer(weights_, block_.attention_in, k), kept_.attention_norm.output,
             rows(), product());
      if (context_.config.has_head_norms) normalise_heads(k);
      rotate(k, product(), 1);
      attention(k).forward();
      linear(device_, second_layer(weights_, block_.attention_out, k), kept_.attention[k].attended,
             rows(), context_.line.addend(k));
    }
    return context_.line.sum_into_own_rows();
  }

  [[nodiscard]] float* backward(T const* output_gradient, Gradients<T> gradients) const {
    float* const head_gradient = context_.memory.head_gradient;
    T* const operand = context_.memory.scratch.operand;
    for (int k = 0; k < context_.grains(); ++k) {
      int const fused = context_.grain(k).fused_width;
      linear_backward(device_, second_layer(weights_, block_.attention_out, k),
                      second_layer(gradients, block_.attention_out, k), kept_.attention[k].attended,
                      rows(), output_gradient, product());
      attention(k).backward(head_gradient);
      rotate(k, head_gradient, -1);
      if (context_.config.has_head_norms) normalise_heads_backward(k, head_gradient);
      device_.map(rows(), fused, Cast<float, T>{head_gradient, operand, fused});
      linear_backward(device_, first_layer(weights_, block_.attention_in, k),
                      first_layer(gradients, block_.attention_in, k), kept_.attention_norm.output,
                      rows(), operand, context_.line.addend(k));
    }
    for (std::size_t part = 0; part < block_.head_norms.size(); ++part) {
      context_.line.sum_gradient(context_.memory.norm_addends[part], true,
                                 gradients[block_.head_norms[part]]);
    }
    return context_.line.sum_into_own_rows();
  }

 private:
  enum Part { queries, keys };

  [[nodiscard]] Index rows() const { return context_.line.rows(); }
  [[nodiscard]] int head_width() const { return context_.config.head_width; }
  [[nodiscard]] float* product() const { return context_.memory.scratch.product; }

  [[nodiscard]] Attention<Device, T> attention(int k) const {
    auto const& [samples, positions, dropout] = context_.batch;
    Grain const& grain = context_.grain(k);
    sl::Shape const scores{samples, context_.config.heads, positions, positions};
    return {device_,
            context_.memory.scratch,
            kept_.attention[k],
            {samples, positions, grain.heads.size(), grain.kv_heads, head_width()},
            static_cast<float>(1 / std::sqrt(head_width())),
            dropout.at(layer_, Dropout::probabilities, scores, 1, grain.heads)};
  }

  /// So many of each token's heads, in a grain's array of queries, keys and values.
  [[nodiscard]] TokenRows head_rows(int k, Index count) const {
    return {rows(), count, context_.grain(k).fused_width, head_width()};
  }

  void rotate(int k, float* fused, float direction) const {
    Grain const& grain = context_.grain(k);
    TokenRows const heads = head_rows(k, grain.heads.size() + grain.kv_heads);
    device_.map(
        heads.count(), heads.width / 2,
        Rotate{heads, fused, context_.memory.rotations, context_.batch.positions, direction});
  }

  [[nodiscard]] Index first_head_of(int k, Part part) const {
    return part == queries ? 0 : context_.grain(k).heads.size();
  }

  [[nodiscard]] NormState head_norm(int k, Part part) const {
    Grain const& grain = context_.grain(k);
    return {head_rows(k, part == queries ? grain.heads.size() : grain.kv_heads),
            kept_.attention[k].projected + first_head_of(k, part) * head_width(),
            kept_.attention[k].inverse_root + first_head_of(k, part) * rows()};
  }

  /// In `product`.
  void normalise_heads(int k) const {
    int const fused = context_.grain(k).fused_width;
    device_.map(rows(), fused, Cast<float, float>{product(), kept_.attention[k].projected, fused});
    for (Part const part : {queries, keys}) {
      rms_norm(device_, head_norm(k, part), weights_[block_.head_norms[part]].data(),
               context_.epsilon(), product() + first_head_of(k, part) * head_width());
    }
  }

  /// In place. It leaves the grain's addends of the two weights' gradients.
  void normalise_heads_backward(int k, float* gradient) const {
    for (Part const part : {queries, keys}) {
      NormBackward<T> const norm{head_norm(k, part), weights_[block_.head_norms[part]].data(),
                                 gradient + first_head_of(k, part) * head_width(),
                                 context_.memory.scratch.row_values};
      rms_norm_backward(device_, norm, context_.memory.norm_addends[part][k]);
    }
  }

  Context<Device, T>& context_;
  Device& device_;
  int layer_;
  Block const& block_;
  BlockActivations<T> const& kept_;
  Weights<T> weights_;
};

}  // namespace lm::llama
