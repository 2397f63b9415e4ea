#pragma once

#include <shardlib/optim/loss_scaler.hpp>

#include <span>

namespace shardlib {

template <class Place>
LossScaler<Place>::LossScaler(Group<Place> const& group, LossScalerOptions const& options)
    : detail::OwnState<Place>{group}, options_{options} {
  std::string const description =
      detail::concat("initial_scale ", options.initial_scale, ", growth_factor ",
                     options.growth_factor, ", backoff_factor ", options.backoff_factor,
                     " and growth_interval ", options.growth_interval);
  group.host().agree("the set-up of a loss scaler", description);
  bool const are_finite =
      is_finite(options.initial_scale + options.growth_factor + options.backoff_factor);
  if (!are_finite || options.initial_scale <= 0 || options.growth_factor < 1 ||
      options.backoff_factor <= 0 || options.backoff_factor > 1 || options.growth_interval < 1) {
    throw UsageError("the loss scaler has ", description,
                     ". Use numbers above 0, a growth of 1 or more and a backoff of 1 or less.");
  }
  detail::ScalerState const start{0, options.initial_scale, false, false};
  state_ = this->keep_copy(std::span{&start, 1});
  this->list_scalar("loss_scaler.scale", &state_->scale);
  this->list_scalar("loss_scaler.clean_steps", &state_->clean_steps);
  group.synchronize(group.stream());
}

template <class Place>
LossScaler<Place>::~LossScaler() {
  while (!users_.empty()) forget_(*users_.back());
  set_lent(false);
}

template <class Place>
float const* LossScaler<Place>::scale(StreamRef<Place> stream) const {
  set_lent(true);
  return current(stream);
}

template <class Place>
void LossScaler<Place>::attach(detail::NormReducer<Place>& user,
                               void (*forget)(detail::NormReducer<Place>&)) {
  users_.push_back(&user);
  forget_ = forget;
}

template <class Place>
void LossScaler<Place>::set_lent(bool is_lent) const {
  if (std::exchange(is_lent_, is_lent) != is_lent)
    RankStatus::of(this->group().lineage()).lent_scales += is_lent ? 1 : -1;
}

template <class Place>
float const* LossScaler<Place>::current(StreamRef<Place> stream) const {
  this->begin_access(stream);
  return &state_->scale;
}

template <class Place>
float LossScaler<Place>::read(StreamRef<Place> stream) const {
  return this->read_state(&state_->scale, stream);
}

template <class Place>
void LossScaler<Place>::hear(StepReport const* report, bool adapts, StreamRef<Place> stream) {
  this->begin_access(stream);
  adaptations_ += adapts ? 1 : 0;
  if (adapts) set_lent(false);
  shardlib::for_each(stream, 1, detail::AdaptScale{options_, report, adapts, state_});
  this->end_write(stream);
}

}  // namespace shardlib
