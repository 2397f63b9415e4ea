#pragma once

#include <shardlib/train/training.hpp>

#include <limits>
#include <utility>

namespace shardlib {

/// Evaluates held-out samples now and then, ahead of the other callbacks, and sets the training's
/// `validation_loss`. See `Training::evaluate`.
class Validation final : public TrainerCallback {
 public:
  /// `forward` runs on samples 0 to `samples` - 1, after every `every` steps. It is not collective,
  /// but every rank adds the same.
  /// @throws UsageError if a count is below 1, or `forward` is empty.
  Validation(Index samples, Forward forward, Index every = 500)
      : samples_{samples}, forward_{std::move(forward)}, every_{every} {
    if (samples > 0 && every > 0 && forward_) return;
    throw UsageError("cannot validate on ", samples, " samples every ", every,
                     " steps. Use 1 or more of each, and give a forward pass.");
  }

  [[nodiscard]] int order() const override { return -100; }

  /// Collective on the steps at which it evaluates.
  void step_end(Training& training) override {
    if (training.step() % every_ == 0)
      training.set_validation_loss(training.evaluate(samples_, forward_));
  }

 private:
  Index samples_;
  Forward forward_;
  Index every_;
};

/// When `EarlyStopping` gives up. Every rank gives the same.
struct EarlyStoppingOptions {
  /// Validations in a row that may fail to improve.
  Index patience = 5;
  /// A loss improves if it is below the best by more than this.
  double min_delta = 0;
};

/// Ends the run when the validation loss has stopped falling.
class EarlyStopping final : public TrainerCallback {
 public:
  /// It is not collective. Something else, such as a `Validation`, must set the validation loss.
  /// @throws UsageError if `patience` is below 1, or `min_delta` is negative or not finite.
  explicit EarlyStopping(EarlyStoppingOptions const& options = {}) : options_{options} {
    if (options.patience > 0 && is_finite(options.min_delta) && options.min_delta >= 0) return;
    throw UsageError("early stopping has patience ", options.patience, " and min_delta ",
                     options.min_delta, ". Use 1 or more, and 0 or more.");
  }

  /// A run that has stopped stays so when it is resumed.
  void train_begin(Training& training) override {
    if (has_given_up()) training.request_stop();
  }

  /// Judges this step's validation loss, if it has one. One that is not finite never improves.
  void step_end(Training& training) override {
    std::optional<double> const loss = training.validation_loss();
    if (!loss) return;
    bool const improves = is_finite(*loss) && *loss < best_ - options_.min_delta;
    if (improves) best_ = *loss;
    misses_ = improves ? 0 : misses_ + 1;
    if (has_given_up()) training.request_stop();
  }

  State state() override {
    return prefixed("early_stopping.", {value("best", best_), value("misses", misses_)});
  }

  /// Whether `patience` validations in a row have failed to improve, counting across resumes.
  [[nodiscard]] bool has_given_up() const { return misses_ >= options_.patience; }

 private:
  EarlyStoppingOptions options_;
  double best_ = std::numeric_limits<double>::max();
  Index misses_ = 0;
};

}  // namespace shardlib
