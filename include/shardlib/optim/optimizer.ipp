#pragma once

#include <shardlib/optim/optimizer.hpp>

#include <algorithm>
#include <span>
#include <utility>

namespace shardlib {

template <class Place>
Optimizer<Place>::~Optimizer() {}

template <class Place>
void Optimizer<Place>::set_rates(detail::Callback<double(double)> rate, StreamRef<Place> stream) {
  this->begin_access(stream);
  for (std::size_t g = 0; g < first_rates_.size(); ++g) {
    double const lr = rate(first_rates_[g].lr);
    detail::require_in_range("the scheduled rate", lr);
    shardlib::for_each(stream, 1, detail::WriteRate{lr, bases_ + g});
  }
  this->end_write(stream);
}

template <class Place>
Optimizer<Place>::Optimizer(detail::ParameterRef<Place> const& source)
    : detail::Judge<Place>{source.group}, source_{source} {}

template <class Place>
std::string Optimizer<Place>::start(std::string const& name, std::vector<TensorInfo const*> tensors,
                                    std::vector<detail::GroupRates> rates,
                                    detail::AnySchedule<Place> const& schedule) {
  for (detail::GroupRates const& rate : rates) {
    detail::require_in_range("lr", rate.lr);
    detail::require_in_range("weight_decay", rate.weight_decay);
  }
  has_schedule_ = !schedule.is_constant;
  tensors_ = std::move(tensors);
  std::ranges::sort(tensors_);
  first_rates_ = std::move(rates);
  bases_ = this->keep_copy(std::span{std::as_const(first_rates_)});
  now_ = this->keep_copy(std::span{std::as_const(first_rates_)});
  this->list_scalar(name + ".updates", &this->report()->updates);
  advance_ = schedule.advance;

  std::string text;
  for (Index const step : {0, 1, 10, 1000, 100000}) {
    text += detail::concat("\na schedule that gives ", schedule.probe(step), " at step ", step);
  }
  return text;
}

}  // namespace shardlib
