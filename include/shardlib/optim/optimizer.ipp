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
void Optimizer<Place>::begin_access(StreamRef<Place> stream) const {
  begin_update(stream);
  if (homes_ != nullptr) homes_->begin_access(stream);
}

template <class Place>
void Optimizer<Place>::end_write(StreamRef<Place> stream) {
  end_update(stream);
  if (homes_ != nullptr) homes_->end_write(stream);
}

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
    Index const steps = this->read_state(overflows, this->group().stream());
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
  for (TensorInfo const* last = nullptr; Parameter const& parameter : source_.parameters()) {
    TensorInfo const* const tensor = parameter.master.tensor;
    if (std::exchange(last, tensor) == tensor) continue;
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
  this->status()->trained = &source_;
}

template <class Place>
void Optimizer<Place>::start(detail::RuleInfo const& rule, std::span<detail::TensorToPlan> updated,
                             detail::GroupRates own, std::span<ParameterGroup const> groups,
                             detail::AnySchedule<Place> const& schedule,
                             Callback<std::string()> check_rest) {
  constexpr std::string_view what = "the set-up of an optimizer";
  std::string const name = rule.name;
  std::string text;
  this->group().host().together(what, [&] {
    for (std::string_view const role : rule.state_names) {
      if (std::count(rule.state_names.begin(), rule.state_names.end(), role) > 1)
        throw UsageError("the rule ", detail::quote(name), " names ", detail::quote(role),
                         " twice in `element_state`. Give each a name of its own.");
    }
    std::vector<detail::GroupRates> rates;
    for (ParameterGroup const& group : groups) {
      if (!group.select) throw UsageError("a parameter group has no `select`. Give it one.");
      rates.push_back({group.lr.value_or(own.lr), group.weight_decay.value_or(own.weight_decay)});
    }
    rates.push_back(own);
    rates_ = detail::HostRates{rates};
    for (detail::GroupRates const& group : rates)
      text += detail::concat(name, ' ', rule.describe(rule.address, group.weight_decay), '\n');
    text += assign(updated, groups, rates);
    for (Index const step : {0, 1, 10, 1000, 100000})
      text += detail::concat("a schedule that gives ", schedule.probe(1, step), " at step ", step,
                             '\n');
    text += check_rest();
  });
  this->group().host().agree(what, text);

  has_schedule_ = !schedule.is_constant;
  advance_ = schedule.advance;
  this->status()->schedule = schedule.probe;
  if (rule.uses_update) list_counts(name, updated);
  this->list_scalar(name + ".updates", &this->report()->updates);
  this->status()->optional_values = [this, name] { return optional_values(name); };
}

template <class Place>
std::string Optimizer<Place>::assign(std::span<detail::TensorToPlan> updated,
                                     std::span<ParameterGroup const> groups,
                                     std::span<detail::GroupRates const> rates) {
  std::string text;
  for (detail::TensorToPlan& each : updated) {
    TensorInfo const* const tensor = each.tensor;
    std::size_t g = 0;
    while (g < groups.size() && !groups[g].select(*tensor)) ++g;
    this->tensors.push_back(tensor);
    each.group = static_cast<Index>(g);
    this->status()->settings[tensor] = {{"lr", rates[g].lr},
                                        {"weight_decay", rates[g].weight_decay}};
    text += detail::concat(detail::quote(tensor->name), " with lr ", rates[g].lr,
                           " and weight_decay ", rates[g].weight_decay, '\n');
  }
  std::ranges::sort(this->tensors);
  bases_ = this->keep_copy(rates);
  now_ = this->keep_copy(rates);
  planning_ = {this->report(), now_,
               this->keep_copy(std::span<detail::TensorToPlan const>{updated}), nullptr,
               std::ssize(updated)};
  return text;
}

template <class Place>
void Optimizer<Place>::list_counts(std::string const& name,
                                   std::span<detail::TensorToPlan const> updated) {
  planning_.counts = this->keep_copy(std::span<Index const>{std::vector<Index>(updated.size())});
  std::string const before = name + ".updates.";
  for (Index* count = planning_.counts; detail::TensorToPlan const& each : updated) {
    this->list_scalar(before + each.tensor->name, count++);
    this->status()->ownerships[before + each.tensor->name] = {each.tensor, before.size()};
  }
}

}  // namespace shardlib
