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
  if (!metric) {
    this->take(stream);
    has_taken_ = true;
    return true;
  }
  double const score = sign_ * this->group().host().all_gather("a metric", *metric).front();
  if (!is_finite(score) || score > read_score(stream)) return false;
  Place::copy(score_, &score, sizeof(score), stream);
  this->take(stream);
  has_taken_ = true;
  return true;
}

template <class Place>
std::optional<double> BestState<Place>::metric(StreamRef<Place> stream) const {
  double const score = read_score(stream);
  return score == worst ? std::nullopt : std::optional{sign_ * score};
}

template <class Place>
double BestState<Place>::read_score(StreamRef<Place> stream) const {
  double score = 0;
  this->begin_access(stream);
  detail::read_back(this->group(), &score, score_, sizeof(score), stream);
  return score;
}

}  // namespace shardlib
