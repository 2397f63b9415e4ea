#pragma once

#include <shardlib/kernels/update.hpp>
#include <shardlib/optim/parameter_group.hpp>
#include <shardlib/optim/step.hpp>

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

/// What the plan of one tensor's update follows from.
struct TensorToPlan {
  Index group;
  std::uint8_t const* is_used;
};

/// Each tensor counts its own updates, because one that is frozen or unused sits steps out.
template <class Rule>
struct PlanUpdates {
  Rule rule;
  StepReport const* report;
  GroupRates const* rates;
  TensorToPlan const* tensors;
  Index* counts;
  UpdatePlan<typename Rule::Formula::Coefficients>* plans;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    plans[i].skip = report->skipped || (tensors[i].is_used != nullptr && *tensors[i].is_used == 0);
    if (plans[i].skip) return;
    plans[i].gradient_factor = gradient_factor(*report);
    plans[i].coefficients = rule.coefficients(rates[tensors[i].group], ++counts[i]);
    plans[i].noise = static_cast<std::uint32_t>(report->updates);
  }
};

/// Where a shard's rounding noise starts. It follows from the tensor's name and the element's place
/// in it, so that no way of cutting it into runs changes a bit.
inline std::uint32_t noise_position(Shard const& shard) {
  Index const first =
      shard.part.empty() ? 0 : shard.box.global_index(shard.tensor->shape, shard.part.begin);
  return static_cast<std::uint32_t>(hash_text(shard.tensor->name) +
                                    static_cast<std::uint64_t>(first));
}

/// An optimizer that updates every element. Its arithmetic is the `Rule`: its `Formula`, its
/// `name`, the `state_names`, `uses_state()`, `uses_counts`, `describe()` and the `coefficients` of
/// an update. A rule that `gives_directions` writes those instead of the masters.
template <class Rule, class Place, class Schedule>
class DenseOptimizer : public Optimizer<Place> {
 protected:
  /// Collective. `Options` has `lr`, `weight_decay`, `groups`, `only` and `state_dtype`.
  template <class Options>
  SHARDLIB_NOINLINE DenseOptimizer(ParameterRef<Place> const& source, Options const& options,
                                   Rule const& rule, Schedule const& schedule)
      : Optimizer<Place>{source},
        rule_{rule},
        meter_{this->keep_object(
            std::make_shared<GradientMeter<Place>>(source.group, select(source, options.only)))},
        tasks_{this->keep_object(std::make_shared<TaskTable<Update<Formula>, Place>>())} {
    constexpr std::string_view what = "the set-up of an optimizer";
    std::string description = concat(rule.describe(), ", with its state in ", options.state_dtype);
    source.group.host().together(what, [&] {
      rule.validate();
      require_state_dtype("state_dtype", options.state_dtype);
      description += assign(options.groups, {options.lr, options.weight_decay}, schedule);
    });
    source.group.host().agree(what, description);
    list_work(options.state_dtype);
    source.group.synchronize(source.group.stream());
  }

  using Formula = typename Rule::Formula;
  using Plan = UpdatePlan<typename Formula::Coefficients>;

  void update(StreamRef<Place> stream) override {
    shardlib::for_each(
        stream, tensor_count_,
        PlanUpdates<Rule>{rule_, this->report(), this->rates(), to_plan_, counts_, plans_});
    directions_.empty() ? write_masters(tasks_.list(), stream)
                        : Loops<Place>::for_each_pack(stream, tasks_.list());
  }

  /// Runs tasks that write the masters, and with them any codes.
  template <class Task>
  void write_masters(TaskList<Task> const& tasks, StreamRef<Place> stream) const {
    encodes_ ? Loops<Place>::for_each_pack_then_block(stream, tasks)
             : Loops<Place>::for_each_pack(stream, tasks);
  }

  [[nodiscard]] Rule const& rule() const { return rule_; }
  [[nodiscard]] std::span<Parameter const> parameters() const { return meter_.parameters(); }
  /// One for each parameter, if the rule gives them.
  [[nodiscard]] std::vector<Shard> const& directions() const { return directions_; }
  /// One for each tensor, in the placement's memory.
  [[nodiscard]] Plan const* plans() const { return plans_; }

 private:
  static std::vector<Parameter> select(ParameterRef<Place> const& source, Selector const& only) {
    std::vector<Parameter> chosen;
    for (Parameter const& parameter : source.parameters) {
      if (!only || only(*parameter.master.tensor)) chosen.push_back(parameter);
    }
    return chosen;
  }

  /// Puts each tensor in its group, and returns lines for ranks to compare.
  SHARDLIB_NOINLINE std::string assign(std::span<ParameterGroup const> groups, GroupRates own,
                                       Schedule const& schedule) {
    std::vector<GroupRates> rates;
    for (ParameterGroup const& group : groups) {
      if (!group.select) throw UsageError("a parameter group has no `select`. Give it one.");
      rates.push_back({group.lr.value_or(own.lr), group.weight_decay.value_or(own.weight_decay)});
    }
    rates.push_back(own);

    std::string text;
    std::vector<TensorInfo const*> tensors;
    std::vector<TensorToPlan> to_plan;
    for (Parameter const& parameter : meter_.parameters()) {
      TensorInfo const& tensor = *parameter.master.tensor;
      if (!tensors.empty() && tensors.back() == &tensor) continue;
      std::size_t g = 0;
      while (g < groups.size() && !groups[g].select(tensor)) ++g;
      tensors.push_back(&tensor);
      to_plan.push_back({static_cast<Index>(g), parameter.is_used});
      text += concat('\n', quote(tensor.name), " with lr ", rates[g].lr, " and weight_decay ",
                     rates[g].weight_decay);
    }
    tensor_count_ = std::ssize(tensors);
    to_plan_ = this->keep_copy(std::span{std::as_const(to_plan)});
    counts_ = this->keep_copy(std::span<Index const>{std::vector<Index>(tensors.size())});
    plans_ = this->keep(local_buffer<Plan>(this->group(), tensor_count_));
    for (std::size_t i = 0; Rule::uses_counts && i < tensors.size(); ++i) {
      this->list_scalar(concat(Rule::name, ".updates.", tensors[i]->name), counts_ + i);
    }
    return text + this->start(Rule::name, std::move(tensors), std::move(rates), schedule);
  }

  /// Allocates the state where the masters are, and builds the update's tasks.
  void list_work(DType state_dtype) {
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

  ExactSum const* measure(Norm norm, std::string_view label, StreamRef<Place> stream) override {
    return meter_.measure(norm, label, stream);
  }

  Rule rule_;
  GradientMeter<Place>& meter_;
  TaskTable<Update<Formula>, Place>& tasks_;
  std::vector<Shard> directions_;
  bool encodes_ = false;
  Index tensor_count_ = 0;
  // By tensor, in the placement's memory.
  TensorToPlan const* to_plan_ = nullptr;
  Index* counts_ = nullptr;
  Plan* plans_ = nullptr;
};

}  // namespace shardlib::detail
