#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/device/uploads.hpp>
#include <shardlib/fsdp/unit_view.hpp>

#include <algorithm>
#include <cmath>

#include "gpt/engine/activations.hpp"
#include "gpt/engine/embedding.hpp"
#include "gpt/engine/gelu.hpp"
#include "gpt/engine/layer_norm.hpp"
#include "gpt/engine/loss.hpp"
#include "gpt/model/tensors.hpp"
#include "lm/engine/attention.hpp"

namespace lm::gpt {

/// GPT-2's forward and backward passes, a piece at a time. It knows nothing of sharding: each piece
/// borrows the whole tensors that it needs, and writes every element of their gradients.
template <class Device, class T>
class Engine {
 public:
  using Place = typename Device::Place;
  using Config = gpt::Config;
  using Tensors = gpt::Tensors;
  using Weights = sl::UnitView<T const>;
  using Gradients = sl::UnitView<T>;

  /// The size of the memory that the constructor takes.
  static Index bytes_needed(Config const& config, PassShape const& shape) {
    Arena counter;
    Activations<T> const unused{counter, config, shape.samples * shape.positions, shape.positions,
                                Device::row_alignment};
    return counter.bytes();
  }

  /// What it allocates itself.
  static Index bytes_beside(Config const& /*config*/, PassShape const& /*shape*/) { return 0; }

  /// The device, the tensors and the arena's memory must outlive the engine.
  Engine(sl::Mesh<Place> const& /*mesh*/, Device& device, Config const& config,
         Tensors const& tensors, Arena arena, PassShape const& shape)
      : device_{device},
        config_{config},
        tensors_{tensors},
        memory_{arena, config, shape.samples * shape.positions, shape.positions,
                Device::row_alignment},
        slot_writer_{shape.samples * shape.positions, config.vocabulary} {}

  // The forward pass, in order.

  /// It has one stage, and keeps one micro-batch.
  void begin_forward(lm::Slot /*slot*/, Batch const& batch, float dropout_rate) {
    samples_ = batch.samples();
    positions_ = batch.positions;
    dropout_ = {dropout_rate, batch.key};
    std::span const slots = slot_writer_.write(batch);
    uploads_.copy(memory_.slots, slots.data(), slots.size_bytes(), device_.stream());
  }

  void embed(Weights weights) {
    device_.map(
        rows(), width(),
        Embed<T>{memory_.slots, weights[tensors_.token_embedding].data(),
                 weights[tensors_.position_embedding].data(), input_of(0), positions_, width()});
    drop(device_, dropout_.at(0, Dropout::embedding), input_of(0), rows(), width());
  }

  void block(int layer, Weights weights) {
    Block const& block = tensors_.blocks[layer];
    BlockActivations<T> const& kept = memory_.blocks[layer];
    float* const middle = kept.perceptron_norm.state.input;

    normalise(kept.attention_norm, block.attention_norm, weights);
    linear(kept.attention_norm.output, block.attention_in, weights, memory_.scratch.product);
    attention(layer).forward();
    linear(kept.attention.attended, block.attention_out, weights, middle);
    join(middle, input_of(layer), dropout_.at(layer, Dropout::attention));

    normalise(kept.perceptron_norm, block.perceptron_norm, weights);
    multiply(device_, per_token(kept.perceptron_norm.output, width()),
             matrix(weights[block.perceptron_in.weight]), kept.inner);
    device_.map(rows(), config_.inner_width,
                Activate<T>{kept.inner, weights[block.perceptron_in.bias].data(), kept.activated,
                            config_.inner_width});
    linear(kept.activated, block.perceptron_out, weights, input_of(layer + 1));
    join(input_of(layer + 1), middle, dropout_.at(layer, Dropout::perceptron));
  }

  /// The mean over the batch's targets, in the device's memory.
  float const* loss(Weights weights) {
    compute_logits({0, rows()}, weights);
    measure(device_, rows(), predictions());
    device_.template reduce_rows<Sum>(1, static_cast<int>(rows()),
                                      MeanLoss{predictions(), memory_.slots, rows(), memory_.loss});
    return memory_.loss;
  }

  /// In place of `loss`: the logits of what follows one token, in the device's memory.
  float const* logits_after(Index row, Weights weights) {
    compute_logits({row, row + 1}, weights);
    return memory_.logits;
  }

  // The backward pass, in order.

  void loss_backward(float const* scale, Weights weights, Gradients gradients) {
    device_.map(
        rows(), config_.vocabulary,
        LossBackward<T>{predictions(), memory_.slots, rows(), scale, memory_.logit_gradient});
    Matrix<T> gradient = per_token(memory_.logit_gradient, config_.vocabulary);
    gradient.padding = logit_padding();
    multiply(device_, gradient.transposed(), per_token(memory_.final_norm.output, width()),
             gradients[tensors_.output].data());
    multiply(device_, gradient, matrix(weights[tensors_.output]), memory_.scratch.product);
    zero(device_, memory_.residual_gradient, rows() * width());
    normalise_backward(memory_.final_norm, tensors_.final_norm, weights, gradients);
  }

  void block_backward(int layer, Weights weights, Gradients gradients) {
    Block const& block = tensors_.blocks[layer];
    BlockActivations<T> const& kept = memory_.blocks[layer];

    join_backward(dropout_.at(layer, Dropout::perceptron));
    linear_backward(kept.activated, block.perceptron_out, weights, gradients);
    device_.map(
        rows(), config_.inner_width,
        ActivateBackward<T>{kept.inner, weights[block.perceptron_in.bias].data(),
                            memory_.scratch.product, memory_.scratch.operand, config_.inner_width});
    linear_backward(kept.perceptron_norm.output, block.perceptron_in, weights, gradients);
    normalise_backward(kept.perceptron_norm, block.perceptron_norm, weights, gradients);

    join_backward(dropout_.at(layer, Dropout::attention));
    linear_backward(kept.attention.attended, block.attention_out, weights, gradients);
    attention(layer).backward(memory_.scratch.operand);
    linear_backward(kept.attention_norm.output, block.attention_in, weights, gradients);
    normalise_backward(kept.attention_norm, block.attention_norm, weights, gradients);
  }

  void embed_backward(Gradients gradients) {
    float* const gradient = memory_.residual_gradient;
    drop(device_, dropout_.at(0, Dropout::embedding), gradient, rows(), width());

    sl::TensorView<T> const tokens = gradients[tensors_.token_embedding];
    if (!config_.tied) zero(device_, tokens.data(), tokens.size());
    device_.map(rows(), width(),
                TokenTableBackward<T>{memory_.slots, gradient, tokens.data(), width()});

    sl::TensorView<T> const positions = gradients[tensors_.position_embedding];
    auto const used = static_cast<int>(positions_ * width());
    device_.sum_columns(samples_, used, Read<float>{gradient, used}, positions.data());
    zero(device_, positions.data() + used, positions.size() - used);
  }

 private:
  [[nodiscard]] Index rows() const { return samples_ * positions_; }
  [[nodiscard]] int width() const { return config_.width; }
  [[nodiscard]] Index logit_padding() const { return memory_.logit_pitch - config_.vocabulary; }

  [[nodiscard]] Matrix<T> per_token(T const* data, Index columns) const {
    return {data, rows(), columns};
  }

  /// The residual stream before a block, or after the last one.
  [[nodiscard]] float* input_of(int layer) const {
    return layer < config_.layers ? memory_.blocks[layer].attention_norm.state.input
                                  : memory_.final_norm.state.input;
  }

  [[nodiscard]] Softmax predictions() const {
    return {.scores = memory_.logits,
            .peak = memory_.logit_peak,
            .sum = memory_.logit_sum,
            .width = config_.vocabulary,
            .pitch = memory_.logit_pitch};
  }

  [[nodiscard]] Attention<Device, T> attention(int layer) const {
    double scale = config_.scales_by_head_width ? 1 / std::sqrt(config_.head_width()) : 1;
    if (config_.scales_by_layer) scale /= layer + 1;
    HeadLayout const layout{samples_, positions_, config_.heads, config_.heads,
                            config_.head_width()};
    return {device_, memory_.scratch,           memory_.blocks[layer].attention,
            layout,  static_cast<float>(scale), dropout_.at(layer, Dropout::probabilities)};
  }

  void compute_logits(sl::Range tokens, Weights weights) {
    normalise(memory_.final_norm, tensors_.final_norm, weights);
    Matrix<T> const input{memory_.final_norm.output + tokens.begin * width(), tokens.size(),
                          width()};
    multiply(device_, input, matrix(weights[tensors_.output]).transposed(), memory_.logits,
             {.c_padding = logit_padding()});
  }

  void normalise(NormActivations<T> const& kept, Layer layer, Weights weights) {
    Normalise<T> const norm{kept.state, weights[layer.weight].data(), weights[layer.bias].data(),
                            kept.output};
    layer_norm(device_, rows(), norm, static_cast<float>(config_.norm_epsilon));
  }

  /// Takes the output's gradient from `product`, and adds the input's to the residual stream's.
  void normalise_backward(NormActivations<T> const& kept, Layer layer, Weights weights,
                          Gradients gradients) {
    NormBackward<T> const norm{.state = kept.state,
                               .weight = weights[layer.weight].data(),
                               .output_gradient = memory_.scratch.product,
                               .shift = memory_.scratch.row_values,
                               .stretch = memory_.scratch.row_values + rows(),
                               .residual_gradient = memory_.residual_gradient};
    layer_norm_backward(device_, rows(), norm, gradients[layer.weight].data(),
                        gradients[layer.bias].data());
  }

  void linear(T const* input, Layer layer, Weights weights, float* output) {
    Matrix<T> const weight = matrix(weights[layer.weight]);
    auto const outputs = static_cast<int>(weight.columns);
    multiply(device_, per_token(input, weight.rows), weight, output);
    device_.map(rows(), outputs, Add<T>{output, weights[layer.bias].data(), 0, outputs});
  }

  /// Takes the output's gradient from `operand`, and leaves the input's in `product`.
  void linear_backward(T const* input, Layer layer, Weights weights, Gradients gradients) {
    Matrix<T> const weight = matrix(weights[layer.weight]);
    auto const outputs = static_cast<int>(weight.columns);
    Matrix<T> const gradient = per_token(memory_.scratch.operand, outputs);
    device_.sum_columns(rows(), outputs, Read<T>{gradient.data, outputs},
                        gradients[layer.bias].data());
    multiply(device_, per_token(input, weight.rows).transposed(), gradient,
             gradients[layer.weight].data());
    multiply(device_, gradient, weight.transposed(), memory_.scratch.product);
  }

  /// Turns a branch's output into the next point of the residual stream.
  void join(float* branch, float const* residual, Dropout const& dropout) {
    drop(device_, dropout, branch, rows(), width());
    device_.map(rows(), width(), Add<float>{branch, residual, width(), width()});
  }

  /// Leaves the gradient of the branch's output in `operand`.
  void join_backward(Dropout const& dropout) {
    device_.map(rows(), width(),
                Cast<float, T>{memory_.residual_gradient, memory_.scratch.operand, width()});
    drop(device_, dropout, memory_.scratch.operand, rows(), width());
  }

  Device& device_;
  Config config_;
  Tensors const& tensors_;
  Activations<T> memory_;
  SlotWriter slot_writer_;
  sl::Uploads<Place> uploads_;
  // Of the current batch.
  Index samples_ = 0;
  Index positions_ = 0;
  Dropouts dropout_;
};

}  // namespace lm::gpt
