#pragma once

#include <shardlib/device/uploads.hpp>
#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/lookup.hpp>

#include <optional>
#include <string>
#include <vector>

#include "llama/engine/attention_branch.hpp"
#include "llama/engine/experts.hpp"
#include "llama/engine/residual_stream.hpp"

namespace lm::llama {

// NOLINTBEGIN(bugprone-unchecked-optional-access): `value` throws for a piece of another stage

/// Llama's and Mixtral's forward and backward passes over one stage, a piece at a time. Each piece
/// borrows the local tensors that it needs, and writes every element of their gradients. A pass
/// with no tokens only serves the other ranks with this one's experts.
template <class Device, class T>
class Engine {
 public:
  using Place = typename Device::Place;
  using Config = llama::Config;
  using Tensors = llama::Tensors;

  /// The size of the memory that the constructor takes.
  static Index bytes_needed(Config const& config, PassShape const& shape) {
    return arena_bytes<T>(config, shape);
  }

  /// What it allocates itself.
  static Index bytes_beside(Config const& config, PassShape const& shape) {
    return library_bytes(config, sl::dtype_of<T>, shape);
  }

  /// An expert mixes micro-batches, so their losses and gradients are then sums, and not means.
  static bool gives_sums(Config const& config) { return config.experts > 0; }

  /// Collective. The device, the tensors and the arena's memory must outlive the engine.
  Engine(sl::Mesh<Place> const& mesh, Device& device, Config const& config, Tensors const& tensors,
         Arena arena, PassShape const& shape)
      : tensors_{tensors},
        context_{mesh, device, config, arena, shape},
        residual_{context_},
        host_tokens_(2 * sizes().rows) {
    sl::Group<Place> const& line = mesh.along(tensor_axis);
    if (config.experts > 0) experts_.emplace(mesh.along(expert_axis), sizes(), shape);
    if (shape.slots.front() > 0) {
      lookup_.emplace(line, sizes().vocabulary,
                      sl::SplitLookupOptions{config.width, config.padding_id});
    }
    for (int stage = 0; stage < sizes().stages.count(); ++stage) {
      states_.emplace_back(shape.slots[stage]);
      for (SlotState& state : states_.back()) prepare(state, stage, line);
    }
    std::vector<float> const table = rotation_table(config, shape.positions);
    Place::copy(context_.memory.rotations, table.data(), table.size() * sizeof(float), stream());
  }

  /// The floats that pass between two stages on this rank, for a micro-batch of so many tokens.
  [[nodiscard]] Index boundary_size(Index tokens) const {
    return sizes().token_grains.share(tokens).size() * sizes().width;
  }

  /// Empty, unless a routing has gone past the experts' capacity. No later result is then of use.
  [[nodiscard]] std::string overflow() const { return experts_ ? experts_->overflow : ""; }

  // The forward pass, in order.

  void begin_forward(Slot slot, Batch const& batch, float dropout_rate) {
    states_.at(slot.stage).at(slot.index).batch = {
        batch.samples(), batch.positions, {dropout_rate, batch.key}};
    open(slot);
    for (Index row = 0; row < rows(); ++row) {
      host_tokens_[row] = batch.tokens[row + row / batch.positions];
      host_tokens_[rows() + row] = batch.tokens[row + row / batch.positions + 1];
    }
    uploads_.copy(kept().tokens, host_tokens_.data(), 2 * rows() * sizeof(Token), stream());
  }

  /// On the first stage.
  void embed(Weights<T> weights) {
    lookup_.value().forward(grains_of(weights, tensors_.token_embedding), inputs(),
                            context_.line.addends(rows()), stream());
    take_input(context_.line.sum_into_own_rows());
    residual_.drop_out(input_of(layers().begin), 0, Dropout::embedding);
  }

  /// On any other.
  void take_input(float const* input) { residual_.copy(input, input_of(layers().begin)); }

  void block(int layer, Weights<T> weights) {
    Block const& block = tensors_.blocks[layer];
    BlockActivations<T> const& kept = kept_by(layer);
    float* const middle = kept.perceptron_norm.input;

    residual_.normalise(kept.attention_norm, weights[block.attention_norm]);
    residual_.join({layer, Dropout::attention, block.attention_out.bias}, weights, input_of(layer),
                   attention(layer, weights).forward(), middle);

    residual_.normalise(kept.perceptron_norm, weights[block.perceptron_norm]);
    float* const output =
        block.router ? experts(layer, weights).forward() : perceptron(layer, weights).forward();
    residual_.join({layer, Dropout::perceptron, block.perceptron_out.bias}, weights, middle, output,
                   input_of(layer + 1));
  }

  /// On any stage but the last.
  void give_output(float* output) { residual_.copy(input_of(layers().end), output); }

  /// On the last: the mean or the sum over the batch's targets, in the slot's memory on the device.
  float const* loss(Weights<T> weights) {
    residual_.normalise(final_norm(), weights[tensors_.final_norm]);
    for (int k = 0; k < context_.grains(); ++k)
      linear(context_.device, head(weights, k), final_norm().output, rows(), kept().logits[k]);
    sl::CrossEntropyResults results;
    (gives_sums(context_.config) ? results.sum : results.mean) = kept().loss;
    state().cross_entropy.value().forward(per_word(kept().logits), targets(), results, stream());
    return kept().loss;
  }

  /// In place of `loss`: the logits of what follows one token, in the device's memory.
  float const* logits_after(Index row, Weights<T> weights) {
    float* const logits = context_.memory.prediction;
    residual_.normalise(final_norm(), weights[tensors_.final_norm]);
    for (int k = 0; k < context_.grains(); ++k) {
      linear(context_.device, head(weights, k), final_norm().output + row * sizes().width, 1,
             logits + context_.grain(k).vocabulary.begin);
    }
    context_.line.gather_words(logits);
    return logits;
  }

  // The backward pass, in order.

  void begin_backward(Slot slot) { open(slot); }

  /// On the last stage.
  void loss_backward(float const* scale, Weights<T> weights, Gradients<T> gradients) {
    std::vector<T*> const& logit_gradients = context_.memory.logit_gradients;
    state().cross_entropy.value().backward(per_word(kept().logits), per_word(logit_gradients),
                                           {.scale = scale}, stream());
    for (int k = 0; k < context_.grains(); ++k) {
      linear_backward(context_.device, head(weights, k), head(gradients, k), final_norm().output,
                      rows(), logit_gradients[k], context_.line.addend(k));
    }
    zero(context_.device, residual_.gradient(), boundary_size(rows()));
    residual_.normalise_backward(final_norm(), weights[tensors_.final_norm],
                                 gradients[tensors_.final_norm], context_.line.sum_into_own_rows());
  }

  /// On any other.
  void take_output_gradient(float const* gradient) {
    residual_.copy(gradient, residual_.gradient());
  }

  void block_backward(int layer, Weights<T> weights, Gradients<T> gradients) {
    Block const& block = tensors_.blocks[layer];
    BlockActivations<T> const& kept = kept_by(layer);

    T const* output =
        residual_.join_backward({layer, Dropout::perceptron, block.perceptron_out.bias}, gradients);
    float* input = block.router ? experts(layer, weights).backward(output, gradients)
                                : perceptron(layer, weights).backward(output, gradients);
    residual_.normalise_backward(kept.perceptron_norm, weights[block.perceptron_norm],
                                 gradients[block.perceptron_norm], input);

    output =
        residual_.join_backward({layer, Dropout::attention, block.attention_out.bias}, gradients);
    input = attention(layer, weights).backward(output, gradients);
    residual_.normalise_backward(kept.attention_norm, weights[block.attention_norm],
                                 gradients[block.attention_norm], input);
  }

  /// On any stage but the first.
  void give_input_gradient(float* gradient) { residual_.copy(residual_.gradient(), gradient); }

  /// On the first.
  void embed_backward(Gradients<T> gradients) {
    float* const all = context_.memory.residual;
    bool const follows_head = context_.config.tied && sizes().stages.count() == 1;
    residual_.drop_out(residual_.gradient(), 0, Dropout::embedding);
    context_.line.gather_rows(all);
    lookup_.value().backward(inputs(), context_.line.all_rows(all),
                             grains_of(gradients, tensors_.token_embedding),
                             {.accumulate = follows_head}, stream());
  }

 private:
  /// What a slot keeps outside the arena.
  struct SlotState {
    MicroBatch batch;
    /// For each of the stage's blocks, if they have experts.
    std::vector<sl::ExpertRouting<Place>> routings;
    std::optional<sl::SplitCrossEntropy<Place>> cross_entropy;
  };

  void prepare(SlotState& state, int stage, sl::Group<Place> const& line) {
    if (stage == sizes().stages.last()) state.cross_entropy.emplace(line, sizes().vocabulary);
    if (!experts_) return;
    for (Index layer = 0; layer < sizes().stages.layers_of(stage).size(); ++layer)
      state.routings.push_back(experts_->dispatcher.make_routing());
  }

  void open(Slot slot) {
    slot_ = slot;
    context_.batch = state().batch;
    context_.line.set_rows(context_.batch.samples * context_.batch.positions);
  }

  [[nodiscard]] auto stream() const { return context_.device.stream(); }
  [[nodiscard]] Extents const& sizes() const { return context_.memory.sizes; }
  [[nodiscard]] Index rows() const { return context_.line.rows(); }
  [[nodiscard]] sl::Range layers() const { return sizes().stages.layers_of(slot_.stage); }
  [[nodiscard]] SlotState& state() { return states_.at(slot_.stage).at(slot_.index); }

  [[nodiscard]] SlotActivations<T> const& kept() const {
    return context_.memory.slots[slot_.stage][slot_.index];
  }
  [[nodiscard]] BlockActivations<T> const& kept_by(Index layer) const {
    return kept().blocks.at(layer - layers().begin);
  }
  [[nodiscard]] NormActivations<T> const& final_norm() const { return kept().final_norm.value(); }
  [[nodiscard]] auto inputs() const { return array(kept().tokens, rows()); }
  [[nodiscard]] auto targets() const { return array(kept().tokens + rows(), rows()); }

  /// The residual stream before one of the stage's blocks, or after its last.
  [[nodiscard]] float* input_of(Index layer) const {
    if (layer < layers().end) return kept_by(layer).attention_norm.input;
    return kept().final_norm ? final_norm().input : context_.memory.residual;
  }

  template <class U>
  static auto grains_of(sl::UnitView<U> const& tensors, sl::TensorId tensor) {
    return [&tensors, tensor](int k) { return tensors.grain(tensor, k); };
  }

  template <class U>
  [[nodiscard]] auto per_word(std::vector<U*> const& grains) const {
    return [&](int k) { return array(grains[k], rows() * context_.grain(k).vocabulary.size()); };
  }

  template <class U>
  [[nodiscard]] Linear<U> head(sl::UnitView<U> const& tensors, int k) const {
    return {tensors.grain(tensors_.output, k)};
  }

  AttentionBranch<Device, T> attention(int layer, Weights<T> weights) {
    return {context_, layer, tensors_.blocks[layer], kept_by(layer), weights};
  }

  PerceptronBranch<Device, T> perceptron(int layer, Weights<T> weights) {
    return {context_, tensors_.blocks[layer], kept_by(layer), weights};
  }

  ExpertBranch<Device, T> experts(int layer, Weights<T> weights) {
    return {context_,
            experts_.value(),
            state().routings[layer - layers().begin],
            tensors_.blocks[layer],
            kept_by(layer),
            weights};
  }

  Tensors const& tensors_;
  Context<Device, T> context_;
  ResidualStream<Device, T> residual_;
  std::optional<ExpertLine<Place, T>> experts_;
  /// On the rank of the first stage.
  std::optional<sl::SplitLookup<Place>> lookup_;
  /// By stage.
  std::vector<std::vector<SlotState>> states_;
  std::vector<Token> host_tokens_;
  sl::Uploads<Place> uploads_;
  /// Of the pass that is under way.
  Slot slot_;
};

// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace lm::llama
