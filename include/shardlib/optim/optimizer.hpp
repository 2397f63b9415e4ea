#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/optim/judge.hpp>
#include <shardlib/optim/schedule.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {
namespace detail {

/// The numbers in which parameter groups differ.
struct GroupRates {
  double lr;
  double weight_decay;
};

inline void require_in_range(std::string_view what, double value, bool is_fraction = false) {
  if (is_finite(value) && value >= 0 && (!is_fraction || value < 1)) return;
  throw UsageError(what, " is ", value, ". Use a finite number of 0 or more",
                   is_fraction ? " and below 1." : ".");
}

/// Counts an update, and finds each group's rates for it.
template <class Schedule>
struct AdvanceSchedule {
  Schedule schedule;
  StepReport* report;
  GroupRates const* bases;
  GroupRates* now;
  Index group_count;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (report->skipped) return;
    Index const step = report->updates++;
    for (Index g = 0; g < group_count; ++g)
      now[g] = {schedule(bases[g].lr, step), bases[g].weight_decay};
    report->lr = now[group_count - 1].lr;  // the optimizer's own group comes last
  }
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

template <class Place>
struct Stepper;

}  // namespace detail

/// Any of shardlib's optimizers. See `step`, and `use` for a loss scaler or a pipeline.
///
/// It is a `ShardSource`. Its shards are its state, under names such as "wte.weight.exp_avg", and
/// its counts of updates, such as "adamw.updates". It cannot move.
template <class Place = Cpu>
class Optimizer : public detail::Judge<Place> {
 public:
  virtual ~Optimizer() = default;

  /// Schedules from the host: each group's base rate becomes `rate(the one that it was made with)`.
  /// It is queued on `stream` and is not collective, but every rank sets the same.
  /// @throws UsageError if a rate is negative or not finite.
  void set_rates(detail::Callback<double(double)> rate, StreamRef<Place> stream = {}) {
    this->begin_access(stream);
    for (std::size_t g = 0; g < first_rates_.size(); ++g) {
      double const lr = rate(first_rates_[g].lr);
      detail::require_in_range("the scheduled rate", lr);
      shardlib::for_each(stream, 1, detail::WriteRate{lr, bases_ + g});
    }
    this->end_write(stream);
  }

  /// Whether it has a schedule other than `ConstantRate`.
  [[nodiscard]] bool has_schedule() const { return has_schedule_; }

  /// True between a backward pass and its step, if the source can tell.
  [[nodiscard]] bool has_pending_gradients() const { return source_.has_pending_gradients(); }

 protected:
  explicit Optimizer(detail::ParameterRef<Place> const& source)
      : detail::Judge<Place>{source.group}, source_{source} {}

  /// Collective, after the source's `begin_access`. Returns the blocks of a `Reading`.
  virtual detail::ExactSum const* measure(Norm norm, std::string_view label,
                                          StreamRef<Place> stream) = 0;
  /// Follows the report, which is final.
  virtual void update(StreamRef<Place> stream) = 0;

  /// Once, from the constructor. Returns lines for ranks to compare.
  template <class Schedule>
  std::string start(std::string const& name, std::vector<TensorInfo const*> tensors,
                    std::vector<detail::GroupRates> rates, Schedule const& schedule) {
    static_assert(RateSchedule<Schedule>,
                  "shardlib: a schedule must be trivially copyable and have `double operator()("
                  "double base, Index step) const`; see WarmupCosine for a model");
    if constexpr (requires { schedule.validate(); }) schedule.validate();
    for (detail::GroupRates const& rate : rates) {
      detail::require_in_range("lr", rate.lr);
      detail::require_in_range("weight_decay", rate.weight_decay);
    }
    has_schedule_ = !std::is_same_v<Schedule, ConstantRate>;
    tensors_ = std::move(tensors);
    std::ranges::sort(tensors_);
    first_rates_ = std::move(rates);
    bases_ = this->keep_copy(std::span{std::as_const(first_rates_)});
    now_ = this->keep_copy(std::span{std::as_const(first_rates_)});
    this->list_scalar(name + ".updates", &this->report()->updates);
    advance_ = [this, schedule](StreamRef<Place> stream) {
      shardlib::for_each(stream, 1,
                         detail::AdvanceSchedule<Schedule>{schedule, this->report(), bases_, now_,
                                                           std::ssize(first_rates_)});
    };
    std::string text;
    for (Index const step : {0, 1, 10, 1000, 100000}) {
      text += detail::concat("\na schedule that gives ", schedule(1.0, step), " at step ", step);
    }
    return text;
  }

  /// Counts an update that no step makes. The report must be final.
  void advance(StreamRef<Place> stream) { advance_(stream); }

  /// For each group, during `update`.
  [[nodiscard]] detail::GroupRates const* rates() const { return now_; }

 private:
  friend struct detail::Stepper<Place>;

  struct Measured {
    Index gradient_version;
    Norm norm;
  };

  detail::ParameterRef<Place> source_;
  /// In order of address.
  std::vector<TensorInfo const*> tensors_;
  std::vector<detail::GroupRates> first_rates_;
  detail::GroupRates* bases_ = nullptr;
  detail::GroupRates* now_ = nullptr;
  bool has_schedule_ = false;
  std::function<void(StreamRef<Place>)> advance_;
  std::optional<Measured> measured_;
};

}  // namespace shardlib
