#pragma once

#include <shardlib/optim/muon.hpp>

#include <memory>
#include <vector>

#include "lm/engine/device.hpp"
#include "lm/engine/memory.hpp"
#include "lm/train/learner.hpp"

namespace lm {

/// Joins an engine to shardlib. This is all the code that knows the model is sharded over the data
/// axis.
template <template <class, class> class Engine, class Device, class Param>
class ShardedLearner final : public Learner {
 public:
  using Place = typename Device::Place;
  using Passes = Engine<Device, Param>;
  using Config = typename Passes::Config;

  ShardedLearner(sl::Group<Place> const& world, Config const& config, LearnerOptions const& options)
      : config_{config},
        options_{options},
        world_{world},
        stream_{world.stream()},
        mesh_{world, axes()},
        tensors_{declare()},
        fsdp_{sl::make_sharded<Param>(mesh_, tensors_.model, sharding())},
        activations_{allocate_activations()},
        device_{world, options.threads},
        engine_{mesh_, device_, config, tensors_, Arena{activations_.data()}, shape()} {}

  std::unique_ptr<sl::Training> trainer(sl::Sampler& sampler, sl::Passes const& passes,
                                        sl::TrainerOptions const& options) override {
    std::vector<sl::Optimizer<Place>*> given;
    if (options_.uses_muon) given = add_muon(options);
    auto made = std::make_unique<sl::Trainer<Place>>(*fsdp_, given, sampler, passes, options);
    state_bytes_ = made->optimizer().state_bytes() + (muon_ ? muon_->state_bytes() : 0) +
                   (made->ema() != nullptr ? made->ema()->state_bytes() : 0);
    has_average_ = made->ema() != nullptr;
    return made;
  }

  sl::MicroBatch forward(Batch const& batch, float dropout) override {
    return {.weight = static_cast<float>(batch.targets()),
            .loss = run_forward(batch, dropout, [&](auto root) { return engine_.loss(root); })};
  }

  /// The root stays open around the blocks, so that both uses of the tied embedding meet in it.
  void backward(float const* loss_scale) override {
    fsdp_->backward(fsdp_->root(), stream_, [&](auto root, auto root_gradients) {
      engine_.loss_backward(loss_scale, root, root_gradients);
      for (int layer = config_.layers - 1; layer >= 0; --layer) {
        fsdp_->backward(unit_of(layer), stream_, [&](auto weights, auto gradients) {
          engine_.block_backward(layer, weights, gradients);
        });
      }
      engine_.embed_backward(root_gradients);
    });
  }

  sl::Scope keep_gathered() override { return fsdp_->keep_gathered(); }

  void predict(Batch const& batch, Index position, std::span<float> logits) override {
    float const* const values =
        run_forward(batch, 0, [&](auto root) { return engine_.logits_after(position, root); });
    world_.synchronize(stream_);  // it has a deadline, which the copy lacks
    Place::copy(logits.data(), values, logits.size_bytes(), stream_);
  }

  sl::State weights() override { return *fsdp_; }

  [[nodiscard]] Footprint footprint() const override {
    sl::MemoryUse const own = fsdp_->memory();
    sl::MemoryUse const whole = sl::FullySharded<sl::MixedPrecision<Param>, Place>::memory_needed(
        world_, Tensors{config_, true}.model, options_.sharding,
        {.strategy = sl::Strategy::no_shard});
    return {.state = own.masters + state_bytes_ + own.compute_copies + own.gradients,
            .buffers = own.gather_buffers + own.gradient_buffers,
            .activations = activation_bytes(shape()),
            .unsharded = whole.total() + whole.masters * (has_average_ ? 3 : 2) +
                         activation_bytes({options_.samples, options_.positions})};
  }

  std::unique_ptr<sl::Trace> trace(std::filesystem::path const& file) override {
    return std::make_unique<sl::Trace>(world_, file);
  }

 private:
  using Tensors = typename Passes::Tensors;
  static constexpr bool splits_tensors = requires(Tensors& tensors) { tensors.place(true); };

  /// The tensor axis is the innermost, because its ranks talk most.
  [[nodiscard]] std::vector<sl::MeshAxis> axes() const {
    options_.require_mesh_of(world_.size());
    std::vector<sl::MeshAxis> axes{{"data", world_.size() / options_.tensor_ranks}};
    if (splits_tensors) axes.push_back({tensor_axis, options_.tensor_ranks});
    return axes;
  }

  [[nodiscard]] Tensors declare() const {
    Tensors tensors{config_, !options_.init.empty()};
    if constexpr (splits_tensors) tensors.place(options_.sequence_parallel);
    return tensors;
  }

  [[nodiscard]] PassShape shape() const {
    return {options_.samples, options_.positions,
            splits_tensors ? mesh_.coordinate(tensor_axis) : 0, options_.tensor_ranks,
            options_.sequence_parallel};
  }

  [[nodiscard]] std::size_t activation_bytes(PassShape const& of) const {
    return Passes::bytes_needed(config_, of) + Passes::bytes_beside(config_, of);
  }

  [[nodiscard]] sl::ShardingConfig sharding() const {
    sl::ShardingConfig config = options_.sharding;
    config.options.seed = options_.seed;
    config.options.overwrites_gradients = true;
    return config;
  }

  /// Muon at AdamW's rates for the blocks' matrices, and the trainer's usual AdamW for the rest.
  std::vector<sl::Optimizer<Place>*> add_muon(sl::TrainerOptions const& options) {
    auto const is_hidden = [](sl::TensorInfo const& tensor) {
      return tensor.shape.ndim() == 2 && tensor.name.starts_with(Tensors::block_prefix);
    };
    auto const product = [this](sl::MatrixProduct const& p, sl::StreamRef<Place> /*ours*/) {
      multiply(device_, Matrix<float>{p.a, p.rows, p.depth, 1, p.a_is_transposed},
               Matrix<float>{p.b, p.depth, p.columns, 1, p.b_is_transposed}, p.c);
    };
    adamw_ = std::make_unique<sl::AdamW<Place>>(
        *fsdp_,
        sl::AdamWOptions{.lr = options.lr,
                         .weight_decay = options.weight_decay,
                         .groups = {{.select = sl::fewer_dimensions_than(2), .weight_decay = 0.0}},
                         .only = std::not_fn(is_hidden),
                         .state_dtype = options.state_dtype});
    muon_ = std::make_unique<sl::Muon<Place>>(*fsdp_, product,
                                              sl::MuonOptions{.lr = options.lr,
                                                              .weight_decay = options.weight_decay,
                                                              .matches_adamw = true,
                                                              .only = is_hidden,
                                                              .state_dtype = options.state_dtype});
    return {adamw_.get(), muon_.get()};
  }

  /// The root, if the block was not wrapped.
  [[nodiscard]] sl::Unit unit_of(int layer) const {
    return fsdp_->unit_of(tensors_.blocks[layer].attention_in.weight);
  }

  /// Returns what `finish` makes of the last block's output.
  template <class Finish>
  float const* run_forward(Batch const& batch, float dropout, Finish finish) {
    float const* result = nullptr;
    fsdp_->forward(fsdp_->root(), stream_, [&](auto root) {
      engine_.embed(batch, dropout, root);
      for (int layer = 0; layer < config_.layers; ++layer) {
        fsdp_->forward(unit_of(layer), stream_,
                       [&](auto weights) { engine_.block(layer, weights); });
      }
      result = finish(root);
    });
    return result;
  }

  /// Ranks take turns, so that each finds out how much memory the others have left.
  [[nodiscard]] sl::Buffer<std::byte, Place> allocate_activations() const {
    Index const bytes = Passes::bytes_needed(config_, shape());
    sl::Buffer<std::byte, Place> memory;
    for (int turn = 0; turn < world_.size(); ++turn) {
      world_.host().together("the activations", [&] {
        if (turn != world_.rank()) return;
        try {
          memory = {bytes, stream_, world_.allocator()};
        } catch (sl::OutOfMemoryError const& error) {
          throw sl::OutOfMemoryError(
              "the activations do not fit, so lower --micro-batch or --seq: ", error.message());
        }
      });
    }
    return memory;
  }

  Config config_;
  LearnerOptions options_;
  sl::Group<Place> world_;
  sl::StreamRef<Place> stream_;
  sl::Mesh<Place> mesh_;
  Tensors tensors_;
  std::unique_ptr<sl::ShardedModel<Param, Place>> fsdp_;
  sl::Buffer<std::byte, Place> activations_;
  Device device_;
  Passes engine_;
  std::unique_ptr<sl::Optimizer<Place>> adamw_;
  std::unique_ptr<sl::Optimizer<Place>> muon_;
  std::size_t state_bytes_ = 0;
  bool has_average_ = false;
};

/// Collective.
template <template <class, class> class Engine, class Device>
std::unique_ptr<Learner> make_learner(sl::Group<typename Device::Place> const& world,
                                      typename Engine<Device, float>::Config const& config,
                                      LearnerOptions const& options) {
  switch (options.sharding.param_dtype) {
    case sl::DType::bfloat16:
      return std::make_unique<ShardedLearner<Engine, Device, sl::bf16>>(world, config, options);
    case sl::DType::float16:
      return std::make_unique<ShardedLearner<Engine, Device, sl::fp16>>(world, config, options);
    default:
      return std::make_unique<ShardedLearner<Engine, Device, float>>(world, config, options);
  }
}

}  // namespace lm
