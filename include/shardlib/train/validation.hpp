#pragma once

#include <shardlib/train/training.hpp>

#include <limits>

namespace shardlib {

/// Evaluates held-out samples now and then, ahead of the other callbacks, and sets the training's
/// `validation_loss`. See `Training::evaluate`.
class Validation final : public TrainerCallback {
 public:
  /// `forward` runs on samples 0 to `samples` - 1, after every `every` steps. It is not collective,
  /// but every rank adds the same.
  /// @throws UsageError if a count is below 1, or `forward` is empty.
  Validation(Index samples, Forward forward, Index every = 500);

  [[nodiscard]] int order() const override { return -100; }
  /// The next step at which it evaluates.
  [[nodiscard]] Index next_pause(Index step) const override {
    return step - step % every_ + every_;
  }

  /// Collective on the steps at which it evaluates.
  SHARDLIB_BODY void step_end(Training& training) override;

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
  explicit EarlyStopping(EarlyStoppingOptions const& options = {});

  /// A run that has stopped stays so when it is resumed.
  SHARDLIB_BODY void train_begin(Training& training) override;

  /// Judges this step's validation loss, if it has one. One that is not finite never improves.
  SHARDLIB_BODY void step_end(Training& training) override;
  SHARDLIB_BODY State state() override;
  /// It acts only on a validation loss, which comes at another callback's pause.
  [[nodiscard]] Index next_pause(Index /*step*/) const override { return Training::endless; }

  /// Whether `patience` validations in a row have failed to improve, counting across resumes.
  [[nodiscard]] bool has_given_up() const { return misses_ >= options_.patience; }

 private:
  EarlyStoppingOptions options_;
  double best_ = std::numeric_limits<double>::max();
  Index misses_ = 0;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/validation.ipp>
#endif
