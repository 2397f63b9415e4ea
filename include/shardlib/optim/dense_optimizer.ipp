#pragma once

#include <shardlib/optim/dense_optimizer.hpp>

#include <memory>

namespace shardlib::detail {

template <class Rule, class Place>
DenseOptimizer<Rule, Place>::DenseOptimizer(ParameterRef<Place> const& source,
                                            DenseOptions const& options, Rule const& rule,
                                            AnySchedule<Place> const& schedule)
    : Optimizer<Place>{source},
      rule_{rule},
      meter_{this->keep_object(
          std::make_shared<GradientMeter<Place>>(source.group(), select(source, options.only)))},
      tasks_{this->keep_object(std::make_shared<TaskTable<Update<Formula>, Place>>())} {
  constexpr std::string_view what = "the set-up of an optimizer";
  std::string description = concat(rule.describe(), ", with its state in ", options.state_dtype);
  source.group().host().together(what, [&] {
    rule.validate();
    require_state_dtype("state_dtype", options.state_dtype);
    description += assign(options.groups, options.rates, schedule);
  });
  source.group().host().agree(what, description);
  this->require_counted_once(source);
  list_work(options.state_dtype);
  source.group().synchronize(source.group().stream());
}

template <class Rule, class Place>
void DenseOptimizer<Rule, Place>::update(StreamRef<Place> stream) {
  shardlib::for_each(
      stream, tensor_count_,
      PlanUpdates<Rule>{rule_, this->report(), this->rates(), to_plan_, counts_, plans_});
  if (directions_.empty()) return write_masters(tasks_.list(), stream);
  Loops<Place>::for_each_pack(stream, tasks_.list());
}

template <class Rule, class Place>
std::vector<Parameter> DenseOptimizer<Rule, Place>::select(ParameterRef<Place> const& source,
                                                           Selector const& only) {
  std::vector<Parameter> chosen;
  for (Parameter const& parameter : source.parameters()) {
    if (!only || only(*parameter.master.tensor)) chosen.push_back(parameter);
  }
  return chosen;
}

template <class Rule, class Place>
SHARDLIB_NOINLINE std::string DenseOptimizer<Rule, Place>::assign(
    std::span<ParameterGroup const> groups, GroupRates own, AnySchedule<Place> const& schedule) {
  std::vector<GroupRates> rates;
  for (ParameterGroup const& group : groups) {
    if (!group.select) throw UsageError("a parameter group has no `select`. Give it one.");
    rates.push_back({group.lr.value_or(own.lr), group.weight_decay.value_or(own.weight_decay)});
  }
  rates.push_back(own);

  std::string text;
  std::vector<TensorInfo const*> updated;
  std::vector<TensorToPlan> to_plan;
  for (Parameter const& parameter : meter_.parameters()) {
    TensorInfo const& tensor = *parameter.master.tensor;
    if (!updated.empty() && updated.back() == &tensor) continue;
    std::size_t g = 0;
    while (g < groups.size() && !groups[g].select(tensor)) ++g;
    updated.push_back(&tensor);
    to_plan.push_back({static_cast<Index>(g), parameter.is_used});
    text += concat('\n', quote(tensor.name), " with lr ", rates[g].lr, " and weight_decay ",
                   rates[g].weight_decay);
  }
  tensor_count_ = std::ssize(updated);
  to_plan_ = this->keep_copy(std::span{std::as_const(to_plan)});
  counts_ = this->keep_copy(std::span<Index const>{std::vector<Index>(updated.size())});
  plans_ = this->keep(local_buffer<Plan>(this->group(), tensor_count_));
  for (std::size_t i = 0; Rule::uses_counts && i < updated.size(); ++i) {
    std::string const before = concat(Rule::name, ".updates.");
    this->list_scalar(before + updated[i]->name, counts_ + i);
    this->status()->ownerships[before + updated[i]->name] = {updated[i], before.size()};
  }
  return text + this->start(Rule::name, std::move(updated), rates, schedule);
}

template <class Rule, class Place>
void DenseOptimizer<Rule, Place>::list_work(DType state_dtype) {
  std::vector<Shard> masters;
  for (Parameter const& parameter : meter_.parameters()) masters.push_back(parameter.master);
  Memory const memory = masters.empty() ? Place::memory : masters.front().memory;
  std::vector<std::vector<Shard>> state;
  for (char const* const role : Rule::state_names) {
    if (!rule_.uses_state()) break;
    this->list(state.emplace_back(this->mirror(masters, state_dtype, memory, role)), role);
  }
  if constexpr (requires { Rule::gives_directions; })
    directions_ = this->mirror(masters, DType::float32, Place::memory, "direction");
  Plan const* plan = plans_;
  for (std::size_t i = 0; i < masters.size(); ++i) {
    Parameter const& parameter = meter_.parameters()[i];
    if (i > 0 && masters[i].tensor != masters[i - 1].tensor) ++plan;
    Update<Formula> task{{parameter.master.data, parameter.master.dtype},
                         {parameter.gradient, parameter.gradient_dtype},
                         {parameter.compute, parameter.compute_dtype},
                         {},
                         plan,
                         state_dtype,
                         noise_position(parameter.master),
                         parameter.codes};
    encodes_ |= parameter.codes.codec != BlockCodec::none;
    for (std::size_t k = 0; k < state.size(); ++k) task.state[k] = state[k][i].data;
    if (!directions_.empty()) {
      task.master = {directions_[i].data};
      task.compute = {};
    }
    tasks_.add(task, parameter.master.part.size());
  }
  tasks_.upload(this->group().stream(), this->group().allocator());
}

template <class Rule, class Place>
ExactSum* DenseOptimizer<Rule, Place>::measure(Norm norm, StreamRef<Place> stream) {
  return meter_.measure(norm, stream);
}

}  // namespace shardlib::detail
