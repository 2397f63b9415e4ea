#pragma once

#include <shardlib/train/trainer.hpp>

#include <algorithm>
#include <utility>

namespace shardlib {

template <class Place>
Trainer<Place>::Trainer(detail::Sharding<Place>& model, Sampler& sampler, Passes passes,
                        TrainerOptions const& options)
    : Trainer{model, std::vector<Optimizer<Place>*>{}, sampler, std::move(passes), options} {}

template <class Place>
Trainer<Place>::Trainer(detail::Sharding<Place>& model, Optimizer<Place>& optimizer,
                        Sampler& sampler, Passes passes, TrainerOptions const& options)
    : Trainer{model, std::vector<Optimizer<Place>*>{&optimizer}, sampler, std::move(passes),
              options} {}

template <class Place>
Trainer<Place>::Trainer(detail::Sharding<Place>& model, std::vector<Optimizer<Place>*> optimizers,
                        Sampler& sampler, Passes passes, TrainerOptions const& options)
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

template <class Place>
Trainer<Place>::~Trainer() {
  if (scaler_) optimizer().drop_scaler();
}

template <class Place>
void Trainer<Place>::with_averaged_weights(detail::Callback<void()> work) {
  ema_ ? ema_->swapped_in(stream_, work) : work();
}

template <class Place>
State Trainer<Place>::tensors() {
  State all{model_};
  for (std::size_t i = 0; i < optimizers_.size(); ++i) {
    State const own{*optimizers_[i]};
    all.add(i == 0 ? own : prefixed(detail::concat("optimizer_", i, '.'), own));
  }
  if (scaler_) all.add(*scaler_);
  if (ema_) all.add(*ema_);
  return all;
}

template <class Place>
void Trainer<Place>::begin_backward(MicroBatch const& batch) {
  model_.begin_backward_pass(batch, stream_);
}

template <class Place>
float Trainer<Place>::read(float const* loss) {
  float value = 0;
  if (loss != nullptr) detail::read_back(model_.group(), &value, loss, sizeof(value), stream_);
  return value;
}

template <class Place>
bool Trainer<Place>::has_own_schedule() const {
  return std::ranges::any_of(optimizers_, &Optimizer<Place>::has_schedule);
}

template <class Place>
void Trainer<Place>::set_rates(detail::Callback<double(double)> rate) {
  for (Optimizer<Place>* const each : optimizers_) each->set_rates(rate, stream_);
}

template <class Place>
StepReport Trainer<Place>::begin_run() {
  StepReport const report = optimizer().last_report(stream_).read();
  if (ema_ && report.updates == 0) ema_->reset(stream_);  // weights may have been loaded since
  return report;
}

template <class Place>
std::optional<HostChannel> Trainer<Place>::other_stages() const {
  auto const& stages = optimizer().stages();
  return stages ? std::optional{stages->host()} : std::nullopt;
}

template <class Place>
StepReport Trainer<Place>::update() {
  PendingReport<Place> const pending = shardlib::step(optimizers_, options().clip, stream_);
  if (ema_) ema_->update(pending);
  return pending.read();
}

}  // namespace shardlib
