#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/optim/host_rates.hpp>
#include <shardlib/optim/norm_reducer.hpp>
#include <shardlib/optim/parameter_group.hpp>
#include <shardlib/optim/rule_driver.hpp>
#include <shardlib/optim/schedule.hpp>
#include <shardlib/tensor/row_store.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace shardlib {
namespace detail {

/// Where an optimizer keeps its count and its groups' rates, in the placement's memory.
struct RatesOfGroups {
  StepReport* report;
  GroupRates const* bases;
  GroupRates* now;
  Index count;
};

/// Counts an update, and finds each group's rates for it.
template <class Schedule>
struct AdvanceSchedule {
  Schedule schedule;
  RatesOfGroups groups;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (groups.report->skipped) return;
    Index const step = groups.report->updates++;
    for (Index g = 0; g < groups.count; ++g)
      groups.now[g] = {schedule(groups.bases[g].lr, step), groups.bases[g].weight_decay};
    groups.report->lr = groups.now[groups.count - 1].lr;  // the optimizer's own group comes last
  }
};

/// A copy of a schedule without its type, so that an optimizer compiles once for all of them.
template <class Place>
struct AnySchedule {
  template <class Schedule>
  explicit AnySchedule(Schedule const& schedule)
      : is_constant{std::is_same_v<Schedule, ConstantRate>} {
    static_assert(RateSchedule<Schedule>,
                  "shardlib: a schedule must be trivially copyable and have `double operator()("
                  "double base, Index step) const`; see WarmupCosine for a model");
    probe = [schedule](double base, Index step) -> double {
      if constexpr (requires { schedule.validate(); }) schedule.validate();
      return schedule(base, step);
    };
    advance = [schedule](RatesOfGroups const& groups, StreamRef<Place> stream) {
      shardlib::for_each(stream, 1, AdvanceSchedule<Schedule>{schedule, groups});
    };
  }

  bool is_constant;
  /// Validates the schedule on the host, and gives what it makes of a base rate.
  std::function<double(double base, Index step)> probe;
  std::function<void(RatesOfGroups const&, StreamRef<Place>)> advance;
};

struct WriteRate {
  double lr;
  GroupRates* group;
  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const { group->lr = lr; }
};

struct MarkSkipped {
  StepReport* report;
  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const { report->skipped = true; }
};

}  // namespace detail

/// An optimizer of any rule and any kind. See `step`, and `use` for a loss scaler or a pipeline.
///
/// It is a `ShardSource`. Its shards are its state, under names such as "wte.weight.exp_avg", and
/// its counts of updates, such as "adamw.updates". It cannot move.
template <class Place = Cpu>
class Optimizer : public detail::NormReducer<Place> {
 public:
  virtual ~Optimizer();

  /// Schedules from the host: each group's base rate becomes `rate(the one that it was made with)`,
  /// from the next update on. It is not collective, but every rank sets the same. Checkpoints keep
  /// the change.
  /// @throws UsageError if a rate is negative or not finite.
  void set_rates(Callback<double(double)> rate, StreamRef<Place> stream = {});

  /// For a schedule that its caller keeps: the rates are `rate(those that set_rates left)`, until
  /// the next call of either. Checkpoints do not keep this.
  void scale_rates(Callback<double(double)> rate) { rates_.schedule(rate); }

  /// What it trains.
  [[nodiscard]] ParameterRef<Place> const& source() const { return source_; }

  /// Whether it has a schedule other than `ConstantRate`.
  [[nodiscard]] bool has_schedule() const { return has_schedule_; }

  /// True between a backward pass and its step, if the source can tell.
  [[nodiscard]] bool has_pending_gradients() const { return source_.has_pending_gradients(); }

  /// @{
  /// As `ShardSource` says. They also send home, and forget, what is cached of a table's state.
  void begin_access(StreamRef<Place> stream) const;
  void end_write(StreamRef<Place> stream);
  /// @}

 protected:
  explicit Optimizer(ParameterRef<Place> const& source);

  /// @{
  /// What a step calls instead. It works on the cached state.
  void begin_update(StreamRef<Place> stream) const {
    detail::NormReducer<Place>::begin_access(stream);
  }
  void end_update(StreamRef<Place> stream) { detail::NormReducer<Place>::end_write(stream); }
  /// @}

  /// Says that some of its state is in the care of `store`, which must outlive it.
  void keep_state_in(RowStore<Place>& store) { homes_ = &store; }

  /// After the source's `begin_access`. Returns this rank's part of the norm.
  virtual detail::ExactSum* measure(Norm norm, StreamRef<Place> stream) = 0;
  /// The shards that it trains, for a clipper. It throws if their gradients are not dense.
  [[nodiscard]] virtual std::span<Parameter const> dense_parameters() const = 0;
  /// Queues the update, as the report and `planning()` say. The report is final by then.
  virtual void update(StreamRef<Place> stream) = 0;

  /// Collective, and called once. Checks the rule, puts each tensor in its group, and has the ranks
  /// compare all that. `check_rest` checks the other options, and returns them as text.
  void start(detail::RuleInfo const& rule, std::span<detail::TensorToPlan> updated,
             detail::GroupRates own, std::span<ParameterGroup const> groups,
             detail::AnySchedule<Place> const& schedule, Callback<std::string()> check_rest);

  /// Counts an update and finds its rates. The report must be final.
  void advance(StreamRef<Place> stream);

  [[nodiscard]] detail::Planning const& planning() const { return planning_; }

 private:
  friend struct detail::Stepper<Place>;

  struct Measured {
    Index gradient_version;
    Norm norm;
  };

  /// Returns a line for each tensor.
  std::string assign(std::span<detail::TensorToPlan> updated,
                     std::span<ParameterGroup const> groups,
                     std::span<detail::GroupRates const> rates);
  void list_counts(std::string const& name, std::span<detail::TensorToPlan const> updated);
  [[nodiscard]] std::vector<HeldValue> optional_values(std::string const& name);

  ParameterRef<Place> source_;
  RowStore<Place>* homes_ = nullptr;
  Index number_ = this->group().lineage().number_an_optimizer();
  detail::HostRates rates_;
  detail::GroupRates* bases_ = nullptr;
  detail::GroupRates* now_ = nullptr;
  detail::Planning planning_{};
  /// The optimizers of a step that this one leads, kept so that listing them allocates nothing.
  std::vector<Optimizer*> listed_;
  bool has_schedule_ = false;
  std::function<void(detail::RatesOfGroups const&, StreamRef<Place>)> advance_;
  std::optional<Measured> measured_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/optimizer.ipp>
#endif
