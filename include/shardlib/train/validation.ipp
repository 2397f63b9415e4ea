#pragma once

#include <shardlib/train/validation.hpp>

#include <optional>
#include <utility>

namespace shardlib {

SHARDLIB_BODY Validation::Validation(Index samples, Forward forward, Index every)
    : samples_{samples}, forward_{std::move(forward)}, every_{every} {
  if (samples > 0 && every > 0 && forward_) return;
  throw UsageError("cannot validate on ", samples, " samples every ", every,
                   " steps. Use 1 or more of each, and give a forward pass.");
}

SHARDLIB_BODY void Validation::step_end(Training& training) {
  if (training.step() % every_ == 0)
    training.set_validation_loss(training.evaluate(samples_, forward_));
}

SHARDLIB_BODY EarlyStopping::EarlyStopping(EarlyStoppingOptions const& options)
    : options_{options} {
  if (options.patience > 0 && is_finite(options.min_delta) && options.min_delta >= 0) return;
  throw UsageError("early stopping has patience ", options.patience, " and min_delta ",
                   options.min_delta, ". Use 1 or more, and 0 or more.");
}

SHARDLIB_BODY void EarlyStopping::train_begin(Training& training) {
  if (has_given_up()) training.request_stop();
}

SHARDLIB_BODY void EarlyStopping::step_end(Training& training) {
  std::optional<double> const loss = training.validation_loss();
  if (!loss) return;
  bool const improves = is_finite(*loss) && *loss < best_ - options_.min_delta;
  if (improves) best_ = *loss;
  misses_ = improves ? 0 : misses_ + 1;
  if (has_given_up()) training.request_stop();
}

SHARDLIB_BODY State EarlyStopping::state() {
  return prefixed("early_stopping.", {value("best", best_), value("misses", misses_)});
}

}  // namespace shardlib
