#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/train/training.hpp>

#include <memory>
#include <optional>
#include <vector>

namespace shardlib {

/// A training loop around the user's forward and backward passes, on the stream of the model's
/// group. Most of its members are `Training`'s. What it is given must outlive it.
template <class Place = Cpu>
class Trainer final : public Training {
 public:
  /// Collective. It makes an AdamW from the options' `lr` and `weight_decay`.
  Trainer(detail::ShardedModelBase<Place>& model, Sampler& sampler, Passes passes,
          TrainerOptions const& options = {});

  /// Collective. With a ready optimizer.
  Trainer(detail::ShardedModelBase<Place>& model, Optimizer<Place>& optimizer, Sampler& sampler,
          Passes passes, TrainerOptions const& options = {});

  /// Collective. With several, which step together.
  Trainer(detail::ShardedModelBase<Place>& model, std::vector<Optimizer<Place>*> optimizers,
          Sampler& sampler, Passes passes, TrainerOptions const& options = {});
  ~Trainer() override;

  /// The first one. If the trainer made it, it lasts as long as the trainer.
  [[nodiscard]] Optimizer<Place>& optimizer() const { return *optimizers_.front(); }
  /// Null unless the options ask for one. The trainer owns it.
  [[nodiscard]] Ema<Place>* ema() const { return ema_.get(); }

  void with_averaged_weights(Callback<void()> work) override;

 private:
  using Stepper = detail::Stepper<Place>;

  State tensors(State const& kept) override;

  void idle(Pass pass) override { model_.idle(pass, stream_); }
  void begin_backward(MicroBatch const& batch) override;
  [[nodiscard]] Index backward_passes() const override { return model_.status()->passes; }
  void discard() override;
  Scope no_sync() override { return model_.no_sync(); }
  float const* loss_scale() override;

  float read(float const* loss) override;

  [[nodiscard]] bool gives_sums() const override { return model_.gives_sums(); }

  [[nodiscard]] bool has_own_schedule() const override;
  void schedule(Callback<double(double)> rate) override;
  StepReport begin_run() override;
  [[nodiscard]] std::optional<HostChannel> other_stages() const override;
  StepReport update() override;
  /// The optimizers may all be of other sources, such as tables.
  void clear_untrained_model();

  detail::ShardedModelBase<Place>& model_;
  StreamRef<Place> stream_;
  std::vector<Optimizer<Place>*> optimizers_;
  std::unique_ptr<LossScaler<Place>> scaler_;
  std::unique_ptr<AdamW<Place>> adamw_;
  std::unique_ptr<Ema<Place>> ema_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/trainer.ipp>
#endif
