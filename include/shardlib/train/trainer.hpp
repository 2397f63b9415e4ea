#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/train/training.hpp>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace shardlib {

/// A training loop around the user's forward and backward passes, on the stream of the model's
/// group. Most of its members are `Training`'s. What it is given must outlive it.
template <class Place = Cpu>
class Trainer final : public Training {
 public:
  /// Collective. It makes an AdamW from the options' `lr` and `weight_decay`.
  Trainer(detail::Sharding<Place>& model, Sampler& sampler, Passes passes,
          TrainerOptions const& options = {})
      : Trainer{model, std::vector<Optimizer<Place>*>{}, sampler, std::move(passes), options} {}

  /// Collective. With a ready optimizer.
  Trainer(detail::Sharding<Place>& model, Optimizer<Place>& optimizer, Sampler& sampler,
          Passes passes, TrainerOptions const& options = {})
      : Trainer{model, std::vector<Optimizer<Place>*>{&optimizer}, sampler, std::move(passes),
                options} {}

  /// Collective. With several, which step together.
  Trainer(detail::Sharding<Place>& model, std::vector<Optimizer<Place>*> optimizers,
          Sampler& sampler, Passes passes, TrainerOptions const& options = {})
      : Training{model.group(), sampler, std::move(passes), options},
        model_{model},
        stream_{model.group().stream()},
        optimizers_{std::move(optimizers)} {
    if (!options.use_amp && model.param_dtype() != DType::float32) {
      throw UsageError("use_amp is off, but the model computes in ", model.param_dtype(),
                       ". Make it with FullPrecision, or turn use_amp on.");
    }
    model.group().host().agree("the options of a trainer", options.ema ? "an EMA" : "no EMA");
    if (optimizers_.empty()) {
      adamw_ = std::make_unique<AdamW<Place>>(
          model, AdamWOptions{.lr = options.lr,
                              .weight_decay = options.weight_decay,
                              .groups = {{.select = fewer_dimensions_than(2), .weight_decay = 0.0}},
                              .state_dtype = options.state_dtype});
      optimizers_.push_back(adamw_.get());
    }
    if (options.ema) ema_ = std::make_unique<Ema<Place>>(model, *options.ema);
    if (model.param_dtype() != DType::float16) return;
    scaler_ = std::make_unique<LossScaler<Place>>(model.group(), options.loss_scaler);
    optimizer().use(*scaler_);
  }

  ~Trainer() override {
    if (scaler_) optimizer().drop_scaler();
  }

  /// The first one. If the trainer made it, it lasts as long as the trainer.
  [[nodiscard]] Optimizer<Place>& optimizer() const { return *optimizers_.front(); }
  /// Null unless the options ask for one. The trainer owns it.
  [[nodiscard]] Ema<Place>* ema() const { return ema_.get(); }

  void with_averaged_weights(detail::Callback<void()> work) override {
    ema_ ? ema_->swapped_in(stream_, work) : work();
  }

 private:
  State tensors() override {
    State all{model_};
    for (std::size_t i = 0; i < optimizers_.size(); ++i) {
      State const own{*optimizers_[i]};
      all.add(i == 0 ? own : prefixed(detail::concat("optimizer_", i, '.'), own));
    }
    if (scaler_) all.add(*scaler_);
    if (ema_) all.add(*ema_);
    return all;
  }

  void idle(Pass pass) override { model_.idle(pass, stream_); }
  void begin_backward(MicroBatch const& batch) override {
    model_.begin_backward_pass(batch, stream_);
  }
  Scope no_sync() override { return model_.no_sync(); }
  float const* loss_scale() override { return scaler_ ? scaler_->scale(stream_) : nullptr; }

  float read(float const* loss) override {
    float value = 0;
    if (loss != nullptr) detail::read_back(model_.group(), &value, loss, sizeof(value), stream_);
    return value;
  }

  [[nodiscard]] bool gives_sums() const override { return model_.gives_sums(); }

  [[nodiscard]] bool has_own_schedule() const override {
    return std::ranges::any_of(optimizers_, &Optimizer<Place>::has_schedule);
  }

  void set_rates(detail::Callback<double(double)> rate) override {
    for (Optimizer<Place>* const each : optimizers_) each->set_rates(rate, stream_);
  }

  StepReport begin_run() override {
    StepReport const report = optimizer().last_report(stream_).read();
    if (ema_ && report.updates == 0) ema_->reset(stream_);  // weights may have been loaded since
    return report;
  }

  [[nodiscard]] std::optional<HostChannel> other_stages() const override {
    auto const& stages = optimizer().stages();
    return stages ? std::optional{stages->host()} : std::nullopt;
  }

  StepReport update() override {
    PendingReport<Place> const pending = shardlib::step(optimizers_, options().clip, stream_);
    if (ema_) ema_->update(pending);
    return pending.read();
  }

  detail::Sharding<Place>& model_;
  StreamRef<Place> stream_;
  std::vector<Optimizer<Place>*> optimizers_;
  std::unique_ptr<LossScaler<Place>> scaler_;
  std::unique_ptr<AdamW<Place>> adamw_;
  std::unique_ptr<Ema<Place>> ema_;
};

}  // namespace shardlib
