#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/unit_view.hpp>
#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/lookup.hpp>
#include <shardlib/parallel/redistribute.hpp>

#include <cmath>
#include <span>
#include <vector>

#include "llama/engine/gate.hpp"
#include "llama/engine/rms_norm.hpp"
#include "llama/engine/rotation.hpp"
#include "llama/model/activations.hpp"
#include "lm/engine/attention.hpp"

// Each rank of a tensor line has its share of every matrix. A branch takes in every row, and gives
// out an addend of every row. Between branches a rank works on its own rows: all of them, or under
// sequence parallelism a share. So two calls are all that joins the ranks, in both passes:
// `sum_into_own_rows` after a branch, and `gather_rows` before one.

namespace lm::llama {

/// Llama's forward and backward passes, a piece at a time. Each piece borrows the local tensors
/// that it needs, and writes every element of their gradients.
template <class Device, class T>
class Engine {
 public:
  using Place = typename Device::Place;
  using Config = llama::Config;
  using Tensors = llama::Tensors;
  using Weights = sl::UnitView<T const>;
  using Gradients = sl::UnitView<T>;

  /// The size of the memory that the constructor takes.
  static Index bytes_needed(Config const& config, PassShape const& shape) {
    return arena_bytes<T>(config, shape);
  }

  /// What it allocates itself.
  static Index bytes_beside(Config const& config, PassShape const& shape) {
    return library_bytes(config, shape);
  }

  /// Collective. The device, the tensors and the arena's memory must outlive the engine.
  Engine(sl::Mesh<Place> const& mesh, Device& device, Config const& config, Tensors const& tensors,
         Arena arena, PassShape const& shape)
      : device_{device},
        config_{config},
        tensors_{tensors},
        shape_{shape},
        memory_{arena, config, shape},
        addends_{mesh.along(tensor_axis).template allocate<float>(sizes().rows * width())},
        redistribute_{mesh.along(tensor_axis)},
        lookup_{mesh.along(tensor_axis),
                split_vocabulary(config, shape),
                {.width = config.width, .padding_id = config.padding_id}},
        cross_entropy_{mesh.along(tensor_axis), split_vocabulary(config, shape)},
        host_tokens_(2 * sizes().rows) {
    redistribute_.reserve(redistribution_bytes(config, shape));
    std::vector<float> const table = rotation_table(config, shape.positions);
    Place::copy(memory_.rotations, table.data(), table.size() * sizeof(float), stream());
  }

  // The forward pass, in order.

  void embed(Batch const& batch, float dropout_rate, Weights weights) {
    samples_ = batch.samples();
    positions_ = batch.positions;
    dropout_ = {dropout_rate, batch.key};
    for (Index row = 0; row < rows(); ++row) {
      host_tokens_[row] = batch.tokens[row + row / positions_];
      host_tokens_[rows() + row] = batch.tokens[row + row / positions_ + 1];
    }
    Place::copy(memory_.tokens, host_tokens_.data(), 2 * rows() * sizeof(Token), stream());
    lookup_.forward(weights[tensors_.token_embedding], inputs(), all_rows(addends()), stream());
    device_.map(own_rows().size(), width(),
                Cast<float, float>{sum_into_own_rows(), input_of(0), width()});
    drop_own_rows(input_of(0), 0, Dropout::embedding);
  }

  void block(int layer, Weights weights) {
    Block const& block = tensors_.blocks[layer];
    BlockActivations<T> const& kept = memory_.blocks[layer];
    float* const middle = kept.perceptron_norm.input;
    int const inner = sizes().inner_width;

    normalise(kept.attention_norm, block.attention_norm, weights);
    linear(kept.attention_norm.output, block.attention_in, weights);
    if (config_.has_head_norms) normalise_heads(layer, weights);
    rotate(product(), 1);
    attention(layer).forward();
    finish_branch(kept.attention.attended, block.attention_out, weights);
    join(input_of(layer), middle, layer, Dropout::attention);

    normalise(kept.perceptron_norm, block.perceptron_norm, weights);
    if (block.perceptron_in.bias) {
      linear(kept.perceptron_norm.output, block.perceptron_in, weights);
      device_.map(rows(), 2 * inner, Cast<float, T>{product(), kept.inner, 2 * inner});
    } else {
      project(kept.perceptron_norm.output, weights[block.perceptron_in.weight], kept.inner);
    }
    device_.map(rows(), inner, Gate<T>{kept.inner, kept.gated, inner});
    finish_branch(kept.gated, block.perceptron_out, weights);
    join(middle, input_of(layer + 1), layer, Dropout::perceptron);
  }

  /// The mean over the batch's targets, in the device's memory.
  float const* loss(Weights weights) {
    normalise(memory_.final_norm, tensors_.final_norm, weights);
    project(memory_.final_norm.output, weights[tensors_.output], memory_.logits);
    cross_entropy_.forward(per_word(memory_.logits), targets(), {.mean = memory_.loss}, stream());
    return memory_.loss;
  }

  /// In place of `loss`: the logits of what follows one token, in the device's memory.
  float const* logits_after(Index row, Weights weights) {
    normalise(memory_.final_norm, tensors_.final_norm, weights);
    std::span const all = array(memory_.prediction, config_.vocabulary);
    std::span const own = all.subspan(sizes().vocabulary.begin, sizes().vocabulary.size());
    multiply(device_, Matrix<T>{memory_.final_norm.output + row * width(), 1, width()},
             matrix(weights[tensors_.output]).transposed(), own.data());
    redistribute_(own, all, {{config_.vocabulary}, sl::layout::split(0), sl::layout::replicated},
                  stream());
    return all.data();
  }

  // The backward pass, in order.

  void loss_backward(float const* scale, Weights weights, Gradients gradients) {
    cross_entropy_.backward(per_word(memory_.logits), per_word(memory_.logit_gradient),
                            {.scale = scale}, stream());
    linear_backward(memory_.final_norm.output, {tensors_.output, std::nullopt},
                    memory_.logit_gradient, addends(), weights, gradients);
    zero(device_, own_part(memory_.residual_gradient), own_rows().size() * width());
    normalise_backward(memory_.final_norm, tensors_.final_norm, weights, gradients);
  }

  void block_backward(int layer, Weights weights, Gradients gradients) {
    Block const& block = tensors_.blocks[layer];
    BlockActivations<T> const& kept = memory_.blocks[layer];
    T* const operand = memory_.scratch.operand;
    int const inner = sizes().inner_width;
    int const fused = sizes().fused_width;

    join_backward(layer, Dropout::perceptron);
    linear_backward(kept.gated, block.perceptron_out, operand, product(), weights, gradients);
    device_.map(rows(), inner, GateBackward<T>{kept.inner, product(), operand, inner});
    linear_backward(kept.perceptron_norm.output, block.perceptron_in, operand, addends(), weights,
                    gradients);
    normalise_backward(kept.perceptron_norm, block.perceptron_norm, weights, gradients);

    join_backward(layer, Dropout::attention);
    linear_backward(kept.attention.attended, block.attention_out, operand, product(), weights,
                    gradients);
    attention(layer).backward(memory_.head_gradient);
    rotate(memory_.head_gradient, -1);
    if (config_.has_head_norms) normalise_heads_backward(layer, weights, gradients);
    device_.map(rows(), fused, Cast<float, T>{memory_.head_gradient, operand, fused});
    linear_backward(kept.attention_norm.output, block.attention_in, operand, addends(), weights,
                    gradients);
    normalise_backward(kept.attention_norm, block.attention_norm, weights, gradients);
  }

  void embed_backward(Gradients gradients) {
    drop_own_rows(own_part(memory_.residual_gradient), 0, Dropout::embedding);
    gather_rows(memory_.residual_gradient);
    lookup_.backward(inputs(), all_rows(memory_.residual_gradient),
                     gradients[tensors_.token_embedding], {.accumulate = config_.tied}, stream());
  }

 private:
  enum HeadPart { queries, keys };

  [[nodiscard]] auto stream() const { return device_.stream(); }
  [[nodiscard]] Extents const& sizes() const { return memory_.sizes; }
  [[nodiscard]] int width() const { return config_.width; }
  [[nodiscard]] Index rows() const { return samples_ * positions_; }
  [[nodiscard]] sl::Range own_rows() const { return own_rows_of(rows(), shape_); }
  [[nodiscard]] float* product() const { return memory_.scratch.product; }
  [[nodiscard]] float* addends() { return addends_.data(); }
  [[nodiscard]] float epsilon() const { return static_cast<float>(config_.norm_epsilon); }

  template <class U>
  static std::span<U> array(U* data, Index count) {
    return {data, static_cast<std::size_t>(count)};
  }

  [[nodiscard]] auto inputs() const { return array(memory_.tokens, rows()); }
  [[nodiscard]] auto targets() const { return array(memory_.tokens + rows(), rows()); }
  auto all_rows(auto* data) const { return array(data, rows() * width()); }
  auto per_word(auto* data) const { return array(data, rows() * sizes().vocabulary.size()); }
  auto* own_part(auto* all) const { return all + own_rows().begin * width(); }

  /// The residual stream before a block, or after the last one.
  [[nodiscard]] float* input_of(int layer) const {
    return (layer < config_.layers ? memory_.blocks[layer].attention_norm : memory_.final_norm)
        .input;
  }

  /// Sums the ranks' addends in place, and returns this rank's rows.
  float* sum_into_own_rows() {
    float* const own = own_part(addends());
    redistribute_(all_rows(addends()), array(own, own_rows().size() * width()),
                  {{rows(), width()}, sl::layout::partial, residual_layout(shape_)}, stream());
    return own;
  }

  /// Fills in the other ranks' rows.
  template <class U>
  void gather_rows(U* all) {
    if (!shape_.sequence_parallel) return;
    redistribute_(array(own_part(all), own_rows().size() * width()), all_rows(all),
                  {{rows(), width()}, sl::layout::split(0), sl::layout::replicated}, stream());
  }

  template <class U>
  void drop_own_rows(U* own, int layer, Dropout::Site site) {
    drop(device_, dropout_.at(layer, site, {rows(), width()}, 0, own_rows()), own,
         own_rows().size(), width());
  }

  [[nodiscard]] Attention<Device, T> attention(int layer) const {
    sl::Range const heads = sizes().heads;
    sl::Shape const scores{samples_, config_.heads, positions_, positions_};
    return {device_,
            memory_.scratch,
            memory_.blocks[layer].attention,
            {samples_, positions_, heads.size(), sizes().kv_heads, config_.head_width},
            static_cast<float>(1 / std::sqrt(config_.head_width)),
            dropout_.at(layer, Dropout::probabilities, scores, 1, heads)};
  }

  /// So many of each token's heads, in an array of queries, keys and values.
  [[nodiscard]] TokenRows head_rows(Index count) const {
    return {rows(), count, sizes().fused_width, config_.head_width};
  }

  void rotate(float* fused, float direction) {
    TokenRows const heads = head_rows(sizes().heads.size() + sizes().kv_heads);
    device_.map(heads.count(), heads.width / 2,
                Rotate{heads, fused, memory_.rotations, positions_, direction});
  }

  [[nodiscard]] Index first_head_of(HeadPart part) const {
    return part == queries ? 0 : sizes().heads.size();
  }

  [[nodiscard]] NormState head_norm(int layer, HeadPart part) const {
    BlockActivations<T> const& kept = memory_.blocks[layer];
    return {head_rows(part == queries ? sizes().heads.size() : sizes().kv_heads),
            kept.projected + first_head_of(part) * config_.head_width,
            kept.head_inverse_root + first_head_of(part) * rows()};
  }

  /// In `product`.
  void normalise_heads(int layer, Weights weights) {
    int const fused = sizes().fused_width;
    device_.map(rows(), fused,
                Cast<float, float>{product(), memory_.blocks[layer].projected, fused});
    for (HeadPart const part : {queries, keys}) {
      rms_norm(device_, head_norm(layer, part),
               weights[tensors_.blocks[layer].head_norms[part]].data(), epsilon(),
               product() + first_head_of(part) * config_.head_width);
    }
  }

  /// In `head_gradient`.
  void normalise_heads_backward(int layer, Weights weights, Gradients gradients) {
    for (HeadPart const part : {queries, keys}) {
      sl::TensorId const weight = tensors_.blocks[layer].head_norms[part];
      NormBackward<T> const norm{head_norm(layer, part), weights[weight].data(),
                                 memory_.head_gradient + first_head_of(part) * config_.head_width,
                                 memory_.scratch.row_values};
      rms_norm_backward(device_, norm, gradients[weight].data());
    }
  }

  [[nodiscard]] NormState state_of(NormActivations<T> const& kept) const {
    return {{own_rows().size(), 1, width(), width()}, kept.input, kept.inverse_root};
  }

  void normalise(NormActivations<T> const& kept, sl::TensorId weight, Weights weights) {
    rms_norm(device_, state_of(kept), weights[weight].data(), epsilon(), own_part(kept.output));
    gather_rows(kept.output);
  }

  /// Takes the output's gradient from `addends`, and adds the input's gradient to the
  /// residual stream's.
  void normalise_backward(NormActivations<T> const& kept, sl::TensorId weight, Weights weights,
                          Gradients gradients) {
    float* const gradient = sum_into_own_rows();
    NormBackward<T> const norm{state_of(kept), weights[weight].data(), gradient,
                               memory_.scratch.row_values};
    rms_norm_backward(device_, norm, gradients[weight].data());
    device_.map(own_rows().size(), width(),
                Add<float>{own_part(memory_.residual_gradient), gradient, width(), width()});
  }

  template <class Out>
  void project(T const* input, sl::TensorView<T const> const& weight, Out* output) {
    multiply(device_, Matrix<T>{input, rows(), weight.shape()[1]}, matrix(weight).transposed(),
             output);
  }

  void add_bias(Layer const& layer, Weights weights, float* values, Index count) {
    if (!layer.bias) return;
    sl::TensorView<T const> const bias = weights[*layer.bias];
    auto const outputs = static_cast<int>(bias.size());
    device_.map(count, outputs, Add<T>{values, bias.data(), 0, outputs});
  }

  /// Leaves the output in `product`.
  void linear(T const* input, Layer const& layer, Weights weights) {
    project(input, weights[layer.weight], product());
    add_bias(layer, weights, product(), rows());
  }

  /// A branch's second linear layer. It leaves the output in the rank's own rows of `addends`.
  void finish_branch(T const* input, Layer const& layer, Weights weights) {
    project(input, weights[layer.weight], addends());
    add_bias(layer, weights, sum_into_own_rows(), own_rows().size());
  }

  void linear_backward(T const* input, Layer const& layer, T const* output_gradient,
                       float* input_gradient, Weights weights, Gradients gradients) {
    Matrix<T> const weight = matrix(weights[layer.weight]);
    auto const outputs = static_cast<int>(weight.rows);
    Matrix<T> const gradient{output_gradient, rows(), outputs};
    if (layer.bias) {
      device_.sum_columns(rows(), outputs, Read<T>{output_gradient, outputs},
                          gradients[*layer.bias].data());
    }
    multiply(device_, gradient.transposed(), Matrix<T>{input, rows(), weight.columns},
             gradients[layer.weight].data());
    multiply(device_, gradient, weight, input_gradient);
  }

  /// Adds a branch's output to one point of the residual stream, which gives the next.
  void join(float const* before, float* after, int layer, Dropout::Site site) {
    float* const branch = own_part(addends());
    drop_own_rows(branch, layer, site);
    device_.map(own_rows().size(), width(), Join{before, branch, after, width()});
  }

  /// Leaves every row of the gradient of the branch's output in `operand`.
  void join_backward(int layer, Dropout::Site site) {
    T* const own = own_part(memory_.scratch.operand);
    device_.map(own_rows().size(), width(),
                Cast<float, T>{own_part(memory_.residual_gradient), own, width()});
    drop_own_rows(own, layer, site);
    gather_rows(memory_.scratch.operand);
  }

  Device& device_;
  Config config_;
  Tensors const& tensors_;
  PassShape shape_;
  Activations<T> memory_;
  /// The group's own memory, which it sums without a copy.
  sl::Buffer<float, Place> addends_;
  sl::Redistributor<Place> redistribute_;
  sl::SplitLookup<Place> lookup_;
  sl::SplitCrossEntropy<Place> cross_entropy_;
  std::vector<Token> host_tokens_;
  // Of the current batch.
  Index samples_ = 0;
  Index positions_ = 0;
  Dropouts dropout_;
};

}  // namespace lm::llama
