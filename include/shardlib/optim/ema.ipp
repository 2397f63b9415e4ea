#pragma once

#include <shardlib/optim/ema.hpp>

#include <memory>
#include <span>

namespace shardlib {

template <class Place>
Ema<Place>::Ema(GroupSourceRef<Place> const& source, EmaOptions const& options)
    : detail::WeightCopy<Place>{checked(source, options), "ema", DType::float32,
                                options.offload_to_host},
      options_{options},
      // Only the GPU knows which updates blend, and copies would be made for all of them.
      tasks_{this->keep_object(std::make_shared<detail::StreamedTasks<detail::Blend, Place>>(
          options.every == 1 ? this->stage() : nullptr, 2))} {
  detail::EmaState const start{};
  state_ = this->keep_copy(std::span{&start, 1});
  this->list_scalar("ema.updates", &state_->updates);
  this->list_scalar("ema.count", &state_->count);
  for (std::size_t i = 0; i < this->copies().size(); ++i) {
    Shard const& mean = this->copies()[i];
    tasks_.add(mean.part.size(), [&](detail::OffloadPlan::Section& section) {
      void* const own =
          section.of({mean.data, mean.dtype}, mean.memory, detail::ArrayUse::update).data;
      return detail::Blend{static_cast<float*>(own),
                           this->original(i, section, detail::ArrayUse::read), &state_->rate};
    });
  }
  tasks_.upload(source.group());
  source.group().synchronize(source.group().stream());
}

template <class Place>
void Ema<Place>::reset(StreamRef<Place> stream) {
  this->status()->spoiled.clear();
  this->take(stream);
  Place::zero(state_, sizeof(*state_), stream);
  this->end_write(stream);
}

template <class Place>
GroupSourceRef<Place> Ema<Place>::checked(GroupSourceRef<Place> source, EmaOptions const& options) {
  std::string const description =
      detail::concat("decay ", options.decay, " and every ", options.every);
  source.group().host().agree("the set-up of an EMA",
                              detail::concat(description, options.unbiased ? ", unbiased" : ""));
  if (is_finite(options.decay) && options.decay >= 0 && options.decay < 1 && options.every > 0) {
    return source;
  }
  throw UsageError("the EMA has ", description,
                   ". Use a decay of 0 or more and below 1, and 1 or more for `every`.");
}

template <class Place>
void Ema<Place>::blend(StepReport const* report, StreamRef<Place> stream) {
  // A blend moves nothing between ranks, so nothing else would show that one rank left it out.
  this->group().imply("an EMA's update");
  this->read_source(stream);
  this->begin_access(stream);
  shardlib::for_each(stream, 1, detail::PlanBlend{options_, report, state_});
  tasks_.run(stream);
  this->end_write(stream);
}

template <class Place>
bool Ema<Place>::is_used() const {
  return this->read_state(&state_->updates, this->group().stream()) > 0;
}

}  // namespace shardlib
