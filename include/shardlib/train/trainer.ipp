#pragma once

#include <shardlib/train/trainer.hpp>

#include <algorithm>
#include <any>
#include <iterator>
#include <set>
#include <utility>

namespace shardlib {
namespace detail {

/// Some of a source's shards.
template <class Place>
State state_of_shards(GroupSourceRef<Place> const& source, std::vector<Shard> shards) {
  StatePart part{[status = source.status(), shards = std::move(shards)](AnyGroup const& /*group*/,
                                                                        ViewKind /*kind*/) {
    Listing listing{held_tensors(shards)};
    annotate(listing, status);
    return listing;
  }};
  part.begin_access = [source](NativeStream on) {
    source.begin_trusted_access(stream_from<Place>(on));
  };
  part.end_write = [source](NativeStream on) { source.end_trusted_write(stream_from<Place>(on)); };
  part.place = Place::memory;
  part.status = [status = source.status()] { return status; };
  return Access::make<State>(std::move(part));
}

}  // namespace detail

template <class Place>
Trainer<Place>::Trainer(detail::ShardedModelBase<Place>& model, Sampler& sampler, Passes passes,
                        TrainerOptions const& options)
    : Trainer{model, std::vector<Optimizer<Place>*>{}, sampler, std::move(passes), options} {}

template <class Place>
Trainer<Place>::Trainer(detail::ShardedModelBase<Place>& model, Optimizer<Place>& optimizer,
                        Sampler& sampler, Passes passes, TrainerOptions const& options)
    : Trainer{model, std::vector<Optimizer<Place>*>{&optimizer}, sampler, std::move(passes),
              options} {}

template <class Place>
Trainer<Place>::Trainer(detail::ShardedModelBase<Place>& model,
                        std::vector<Optimizer<Place>*> optimizers, Sampler& sampler, Passes passes,
                        TrainerOptions const& options)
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
  if (model.param_dtype() != DType::float16 || Stepper::scaler_of(optimizers_) != nullptr) return;
  scaler_ = std::make_unique<LossScaler<Place>>(model.group(), options.loss_scaler);
  optimizer().use(*scaler_);
}

template <class Place>
Trainer<Place>::~Trainer() {}

template <class Place>
void Trainer<Place>::with_averaged_weights(Callback<void()> work) {
  // An average of no updates is the weights, however they have been written since it was made.
  ema_ && !is_untouched(*ema_) ? ema_->swapped_in(stream_, work) : work();
}

template <class Place>
float const* Trainer<Place>::loss_scale() {
  LossScaler<Place> const* const scaler = Stepper::scaler_of(optimizers_);
  return scaler == nullptr ? nullptr : scaler->scale(stream_);
}

template <class Place>
State Trainer<Place>::tensors(State const& kept) {
  State all{model_};
  for (std::size_t i = 0; i < optimizers_.size(); ++i) {
    State const own{*optimizers_[i]};
    all.add(i == 0 ? own : prefixed(detail::concat("optimizer_", i, '.'), own));
  }
  if (ema_) all.add(*ema_);

  std::set<TensorInfo const*> listed;
  for (Shard const& shard : model_.shards()) listed.insert(shard.tensor);
  for (detail::StatePart const& part : parts_of(kept)) {
    for (detail::HeldTensor const& tensor : part.list(group(), ViewKind::sharded).tensors)
      listed.insert(tensor.info);
  }
  auto const add_unlisted = [&](GroupSourceRef<Place> const& source) {
    std::vector<Shard> shards;
    std::ranges::copy_if(source.shards(), std::back_inserter(shards),
                         [&](Shard const& shard) { return !listed.contains(shard.tensor); });
    for (Shard const& shard : shards) listed.insert(shard.tensor);
    if (!shards.empty()) all.add(detail::state_of_shards(source, std::move(shards)));
  };
  if (LossScaler<Place>* const scaler = Stepper::scaler_of(optimizers_)) add_unlisted(*scaler);
  for (Optimizer<Place> const* const each : optimizers_) add_unlisted(Stepper::source_of(each));
  // An optimizer that only the user steps, or that updates in backward, is among what is kept.
  for (detail::StatePart const& part : parts_of(kept)) {
    auto const status = part.status();
    if (!status) continue;
    if (auto const* const trained = std::any_cast<GroupSourceRef<Place> const*>(&status->trained))
      add_unlisted(**trained);
  }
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
void Trainer<Place>::schedule(Callback<double(double)> rate) {
  for (Optimizer<Place>* const each : optimizers_) Stepper::schedule(*each, rate);
}

template <class Place>
StepReport Trainer<Place>::begin_run() {
  StepReport const report = optimizer().last_report(stream_).read();
  if (ema_ && is_untouched(*ema_)) ema_->reset(stream_);  // weights may have been written since
  return report;
}

template <class Place>
std::optional<HostChannel> Trainer<Place>::other_stages() const {
  Group<Place> const* const stages = Stepper::stages_of(optimizers_);
  return stages != nullptr ? std::optional{stages->host()} : std::nullopt;
}

template <class Place>
void Trainer<Place>::discard() {
  shardlib::discard(optimizers_, stream_);
  clear_untrained_model();
}

template <class Place>
void Trainer<Place>::clear_untrained_model() {
  if (model_.has_pending_gradients() && model_.status()->awaited == nullptr)
    model_.clear_gradients(stream_);
}

template <class Place>
StepReport Trainer<Place>::update() {
  PendingReport<Place> const pending = shardlib::step(optimizers_, options().clip, stream_);
  clear_untrained_model();
  if (ema_) ema_->update(pending);
  return pending.read();
}

}  // namespace shardlib
