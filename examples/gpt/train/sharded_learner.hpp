#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>

#include <memory>

#include "gpt/engine/engine.hpp"
#include "gpt/train/learner.hpp"

namespace gpt {

/// Joins the engine to shardlib. This is all the code that knows the model is sharded.
template <class Device, class Precision>
class ShardedLearner final : public Learner {
 public:
  using Place = typename Device::Place;

  ShardedLearner(sl::Group<Place> const& world, LearnerOptions const& options)
      : options_{options},
        world_{world},
        stream_{world.stream()},
        tensors_{options.config, !options.init.empty()},
        fsdp_{world, tensors_.model, wrap(), sharding(options.strategy)},
        adamw_{fsdp_,
               {.lr = options.lr,
                .weight_decay = options.weight_decay,
                .groups = {{.select = sl::fewer_dimensions_than(2), .weight_decay = 0.0}}},
               {options.warmup_steps, options.total_steps, options.final_lr_fraction * options.lr}},
        activations_{allocate_activations()},
        device_{world, options.threads},
        engine_{device_,         options.config,   tensors_, Arena{activations_.data()},
                options.samples, options.positions} {}

  void accumulate(Batch const& batch) override {
    float const* const loss = forward(batch, options_.dropout, mean_loss());
    if (loss == nullptr) return fsdp_.idle(sl::Pass::backward, stream_);

    fsdp_.begin_backward_pass({.weight = static_cast<float>(batch.targets()), .loss = loss},
                              stream_);
    // The root stays open around the blocks, so that both uses of the tied embedding meet in it.
    fsdp_.backward(fsdp_.root(), stream_, [&](auto root, auto root_gradients) {
      engine_.loss_backward(root, root_gradients);
      for (int layer = options_.config.layers - 1; layer >= 0; --layer) {
        fsdp_.backward(unit_of(layer), stream_, [&](auto weights, auto gradients) {
          engine_.block_backward(layer, weights, gradients);
        });
      }
      engine_.embed_backward(root_gradients);
    });
  }

  sl::StepReport step() override {
    if (options_.clip == 0) return sl::step(adamw_, sl::NoClip{}, stream_).read();
    return sl::step(adamw_, sl::Clip<sl::L2>{options_.clip}, stream_).read();
  }

  float evaluate(Batch const& batch) override {
    float loss = 0;
    read(forward(batch, 0, mean_loss()), {&loss, 1});
    return loss;
  }

  void predict(Batch const& batch, Index position, std::span<float> logits) override {
    read(forward(batch, 0, [&](auto root) { return engine_.logits_after(position, root); }),
         logits);
  }

  sl::State weights() override { return fsdp_; }
  sl::State optimizer() override { return adamw_; }

  [[nodiscard]] Footprint footprint() const override {
    sl::MemoryUse const own = fsdp_.memory();
    sl::MemoryUse const whole =
        Sharded::memory_needed(world_, tensors_.model, wrap(), sharding(sl::Strategy::no_shard));
    std::size_t const whole_moments = 2 * whole.masters;
    return {.state = own.masters + own.compute_copies + own.gradients + adamw_.state_bytes(),
            .buffers = own.gather_buffers + own.gradient_buffers,
            .activations = activations_.bytes(),
            .unsharded = whole.total() + whole_moments + activations_.bytes()};
  }

 private:
  using Sharded = sl::FullySharded<Precision, Place>;
  using Passes = Engine<Device, typename Precision::Param>;

  static sl::wrap::ByKind wrap() { return {Tensors::block_kind}; }

  [[nodiscard]] sl::ShardingOptions sharding(sl::Strategy strategy) const {
    return {.strategy = strategy,
            .seed = options_.seed,
            .copying_gather = options_.copying_gather,
            .overwrites_gradients = true};
  }

  [[nodiscard]] sl::Unit unit_of(int layer) const {
    return fsdp_.unit_of(tensors_.blocks[layer].attention_in.weight);
  }

  auto mean_loss() {
    return [this](auto root) { return engine_.loss(root); };
  }

  /// Returns what `finish` makes of the last block's output, or null if the batch is empty.
  template <class Finish>
  float const* forward(Batch const& batch, float dropout, Finish finish) {
    if (batch.samples() == 0) {
      fsdp_.idle(sl::Pass::forward, stream_);
      return nullptr;
    }
    float const* result = nullptr;
    fsdp_.forward(fsdp_.root(), stream_, [&](auto root) {
      engine_.embed(batch, dropout, root);
      for (int layer = 0; layer < options_.config.layers; ++layer) {
        fsdp_.forward(unit_of(layer), stream_,
                      [&](auto weights) { engine_.block(layer, weights); });
      }
      result = finish(root);
    });
    return result;
  }

  /// The wait comes first because it has a deadline, which the copy lacks.
  void read(float const* values, std::span<float> host) const {
    world_.synchronize(stream_);
    if (values != nullptr) Place::copy(host.data(), values, host.size_bytes(), stream_);
  }

  /// Ranks take turns, so that each finds out how much memory the others have left.
  [[nodiscard]] sl::Buffer<std::byte, Place> allocate_activations() const {
    Index const bytes = Passes::bytes_needed(options_.config, options_.samples, options_.positions);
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

  LearnerOptions options_;
  sl::Group<Place> world_;
  sl::StreamRef<Place> stream_;
  Tensors tensors_;
  Sharded fsdp_;
  sl::AdamW<Sharded, sl::WarmupCosine> adamw_;
  sl::Buffer<std::byte, Place> activations_;
  Device device_;
  Passes engine_;
};

/// Calls `use` with a value of the type that `dtype` names.
template <class Use>
std::unique_ptr<Learner> with_type(sl::DType dtype, Use use) {
  if (dtype == sl::DType::float32) return use(float{});
  if (dtype == sl::DType::bfloat16) return use(sl::bf16{});
  if (dtype == sl::DType::float16) return use(sl::fp16{});
  throw sl::UsageError("cannot train in ", dtype, ". Use float32, bfloat16 or float16.");
}

/// Collective.
template <class Device>
std::unique_ptr<Learner> make_learner(sl::Group<typename Device::Place> const& world,
                                      LearnerOptions const& options) {
  return with_type(options.param_dtype, [&](auto param) {
    return with_type(options.reduce_dtype, [&](auto reduce) {
      using Precision = sl::MixedPrecision<decltype(param), decltype(reduce)>;
      return std::make_unique<ShardedLearner<Device, Precision>>(world, options);
    });
  });
}

}  // namespace gpt
