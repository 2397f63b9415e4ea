#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/kernels/update.hpp>
#include <shardlib/optim/gradient_meter.hpp>
#include <shardlib/optim/parameter_group.hpp>
#include <shardlib/optim/step.hpp>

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

/// What the options of all dense optimizers have in common. It borrows from them.
struct DenseOptions {
  template <class Options>
  DenseOptions(Options const& options)
      : rates{options.lr, options.weight_decay},
        groups{options.groups},
        only{options.only},
        state_dtype{options.state_dtype} {}

  GroupRates rates;
  std::span<ParameterGroup const> groups;
  Selector const& only;
  DType state_dtype;
};

/// An optimizer that updates every element. Its arithmetic is the `Rule`: its `Formula`, its
/// `name`, the `state_names`, `uses_state()`, `uses_counts`, `describe()` and the `coefficients` of
/// an update. A rule that `gives_directions` writes those instead of the masters.
template <class Rule, class Place>
class DenseOptimizer : public Optimizer<Place> {
 protected:
  /// Collective.
  DenseOptimizer(ParameterRef<Place> const& source, DenseOptions const& options, Rule const& rule,
                 AnySchedule<Place> const& schedule);

  using Formula = typename Rule::Formula;
  using Plan = UpdatePlan<typename Formula::Coefficients>;

  void update(StreamRef<Place> stream) override;

  /// Runs tasks that write the masters, and with them any codes.
  template <class Task>
  void write_masters(TaskList<Task> const& tasks, StreamRef<Place> stream) const {
    if (encodes_) return Loops<Place>::for_each_pack_then_block(stream, tasks);
    Loops<Place>::for_each_pack(stream, tasks);
  }

  [[nodiscard]] Rule const& rule() const { return rule_; }
  [[nodiscard]] std::span<Parameter const> parameters() const { return meter_.parameters(); }
  /// One for each parameter, if the rule gives them.
  [[nodiscard]] std::vector<Shard> const& directions() const { return directions_; }
  /// One for each tensor, in the placement's memory.
  [[nodiscard]] Plan const* plans() const { return plans_; }

 private:
  static std::vector<Parameter> select(ParameterRef<Place> const& source, Selector const& only);

  /// Puts each tensor in its group, and returns lines for ranks to compare.
  std::string assign(std::span<ParameterGroup const> groups, GroupRates own,
                     AnySchedule<Place> const& schedule);

  /// Allocates the state where the masters are, and builds the update's tasks.
  void list_work(DType state_dtype);
  ExactSum* measure(Norm norm, StreamRef<Place> stream) override;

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

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/dense_optimizer.ipp>
#endif
