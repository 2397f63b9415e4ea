#pragma once

#include <shardlib/optim/optimizer.hpp>

#include <algorithm>
#include <charconv>
#include <span>
#include <utility>

namespace shardlib {

template <class Place>
Optimizer<Place>::~Optimizer() {}

template <class Place>
void Optimizer<Place>::set_rates(Callback<double(double)> rate, StreamRef<Place> /*stream*/) {
  rates_.set(rate);
}

template <class Place>
void Optimizer<Place>::advance(StreamRef<Place> stream) {
  for (detail::GroupRates* group = bases_; double const lr : rates_.take_changes())
    shardlib::for_each(stream, 1, detail::WriteRate{lr, group++});
  advance_({this->report(), bases_, now_, rates_.groups()}, stream);
}

template <class Place>
std::vector<HeldValue> Optimizer<Place>::optional_values(std::string const& name) {
  std::string const prefix = detail::concat(name, detail::optional_mark);
  Index* const overflows = &this->report()->overflows_in_a_row;
  auto const count = [this, overflows] {
    Index steps = 0;
    this->begin_access(this->group().stream());
    detail::read_back(this->group(), &steps, overflows, sizeof(steps), this->group().stream());
    return steps == 0 ? "" : detail::concat(steps);
  };
  auto const set_count = [this, overflows](std::string const& text) -> std::function<void()> {
    Index steps = 0;
    std::from_chars(text.data(), text.data() + text.size(), steps);
    return [this, overflows, steps] {
      Place::copy(overflows, &steps, sizeof(steps), this->group().stream());
      this->group().synchronize(this->group().stream());
    };
  };
  std::vector<HeldValue> values{rates_.state(prefix + "rates"),
                                {prefix + "overflows", count, set_count}};

  // What is frozen is the optimizer's state, so that weights alone never bring it into another run.
  for (Parameter const& parameter : source_.parameters()) {
    TensorInfo const* const tensor = parameter.master.tensor;
    auto const known = source_.status()->tensors.find(tensor);
    if (known == source_.status()->tensors.end() ||
        !std::ranges::binary_search(this->tensors, tensor))
      continue;
    std::string const before = prefix + "frozen.";
    values.push_back(detail::frozen_value(before + tensor->name, known->second));
    this->status()->ownerships[values.back().name] = {tensor, before.size()};
  }
  return values;
}

template <class Place>
Optimizer<Place>::Optimizer(ParameterRef<Place> const& source)
    : detail::NormReducer<Place>{source.group()}, source_{source} {
  this->join(source);
  this->status()->keeps_replicas_equal = source.status()->keeps_replicas_equal;
  this->status()->trained = static_cast<GroupSourceRef<Place> const*>(&source_);
}

template <class Place>
std::string Optimizer<Place>::start(std::string const& name, std::vector<TensorInfo const*> updated,
                                    std::vector<detail::GroupRates> const& rates,
                                    detail::AnySchedule<Place> const& schedule) {
  rates_ = detail::HostRates{rates};
  has_schedule_ = !schedule.is_constant;
  this->tensors = std::move(updated);
  std::ranges::sort(this->tensors);
  bases_ = this->keep_copy(std::span{rates});
  now_ = this->keep_copy(std::span{rates});
  this->status()->optional_values = [this, name] { return optional_values(name); };
  this->list_scalar(name + ".updates", &this->report()->updates);
  advance_ = schedule.advance;

  std::string text;
  for (Index const step : {0, 1, 10, 1000, 100000}) {
    text += detail::concat("\na schedule that gives ", schedule.probe(step), " at step ", step);
  }
  return text;
}

}  // namespace shardlib
