#pragma once

#include <shardlib/core/error.hpp>

#include <cmath>
#include <concepts>
#include <type_traits>

namespace shardlib {

/// The rate of update number `step`, counted from 0, given a group's base rate. It runs on the
/// device, where skipped steps are known, so for a GPU its call operator is `SHARDLIB_HOST_DEVICE`.
template <class S>
concept RateSchedule =
    std::is_trivially_copyable_v<S> && requires(S const& schedule, double base, Index step) {
      { schedule(base, step) } -> std::convertible_to<double>;
    };

/// The default schedule, under which only `set_rates` changes a rate.
struct ConstantRate {
  /// Always `base`.
  SHARDLIB_HOST_DEVICE double operator()(double base, Index /*step*/) const { return base; }
};

/// Rises in equal steps to the base rate, falls along half a cosine to `min_lr` at `total_steps`,
/// and stays there.
struct WarmupCosine {
  /// Updates until the base rate is reached. The first has 1 / `warmup_steps` of it.
  Index warmup_steps = 0;
  /// Updates in all, the warm-up included. It must be set. Skipped steps do not count.
  Index total_steps = 0;
  /// A rate, not a fraction of the base. A group whose base rate is lower keeps that.
  double min_lr = 0;

  /// The rate of update number `step`, counted from 0.
  SHARDLIB_HOST_DEVICE double operator()(double base, Index step) const {
    auto const ratio = [](Index a, Index b) {
      return static_cast<double>(a) / static_cast<double>(b);
    };
    if (step < warmup_steps) return base * ratio(step + 1, warmup_steps);
    double const least = min_lr < base ? min_lr : base;
    if (step >= total_steps) return least;
    double const progress = ratio(step - warmup_steps, total_steps - warmup_steps);
    return least + (base - least) * (1 + ::cos(3.141592653589793 * progress)) / 2;
  }

  /// Optimizers call this on any schedule that has it. Throws `UsageError` if a field is negative,
  /// or `total_steps` is zero or below `warmup_steps`.
  void validate() const {
    if (warmup_steps >= 0 && total_steps > 0 && warmup_steps <= total_steps && min_lr >= 0) return;
    throw UsageError("WarmupCosine has warmup_steps ", warmup_steps, ", total_steps ", total_steps,
                     " and min_lr ", min_lr,
                     ". None may be negative, and total_steps is at least 1 and warmup_steps.");
  }
};

}  // namespace shardlib
