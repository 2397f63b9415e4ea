#pragma once

#include <shardlib/optim/best_state.hpp>

#include <span>

namespace shardlib {

template <class Place>
BestState<Place>::BestState(GroupSourceRef<Place> const& source, BestStateOptions const& options)
    : detail::WeightCopy<Place>{source, "best", options.dtype, true},
      sign_{options.higher_is_better ? -1.0 : 1.0} {
  score_ = this->keep_copy(std::span{&worst, 1});
  this->list_scalar("best.score", score_);
  source.group().synchronize(source.group().stream());
}

template <class Place>
bool BestState<Place>::offer(std::optional<double> metric, StreamRef<Place> stream) {
  if (metric) {
    double const score = sign_ * this->group().host().all_gather("a metric", *metric).front();
    if (!is_finite(score) || score > this->read_state(score_, stream)) return false;
    Place::copy(score_, &score, sizeof(score), stream);
  }
  this->take(stream);
  has_taken_ = true;
  return true;
}

template <class Place>
std::optional<double> BestState<Place>::metric(StreamRef<Place> stream) const {
  double const score = this->read_state(score_, stream);
  return score == worst ? std::nullopt : std::optional{sign_ * score};
}

}  // namespace shardlib
