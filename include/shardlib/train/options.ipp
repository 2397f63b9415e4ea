#pragma once

#include <shardlib/train/options.hpp>

#include <algorithm>

namespace shardlib {

SHARDLIB_BODY Index TrainerOptions::rounds(Index micro_batch, int data_ranks) const {
  if (global_batch <= 0) return accumulation;
  return detail::ceil_div<Index>(detail::ceil_div(global_batch, micro_batch), data_ranks);
}

namespace detail {

SHARDLIB_BODY std::function<double(double, Index)> schedule_for(TrainerOptions const& options,
                                                                bool optimizer_has_one,
                                                                Index run_length) {
  bool const shapes_cosine = options.warmup_steps || options.total_steps || options.min_lr != 0;
  if ((options.schedule ? 1 : 0) + (shapes_cosine ? 1 : 0) + (optimizer_has_one ? 1 : 0) > 1) {
    throw UsageError(
        "there are two schedules. Keep one of the optimizer's, the trainer's "
        "`schedule`, and its warm-up and cosine.");
  }
  if (options.schedule || optimizer_has_one || !options.use_warmup_cosine) return options.schedule;
  Index const total = options.total_steps.value_or(
      std::max({run_length, options.warmup_steps.value_or(0), Index{1}}));
  WarmupCosine const cosine{options.warmup_steps.value_or(std::clamp<Index>(total / 10, 1, 5000)),
                            total, options.min_lr};
  cosine.validate();
  return cosine;
}

}  // namespace detail
}  // namespace shardlib
