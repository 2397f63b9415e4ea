#pragma once

#include <shardlib/checkpoint/run_folder.hpp>
#include <shardlib/train/training.hpp>

#include <filesystem>
#include <limits>
#include <optional>

namespace shardlib {

/// When `Checkpoints` saves, and what it keeps. Every rank gives the same.
struct CheckpointOptions {
  /// Steps between saves. Zero is never.
  Index every = 1000;
  /// Save after the last step too. A run that is stopped early always does.
  bool at_end = true;
  /// Zero keeps them all.
  int keep_last = 5;
  /// Also save whenever the validation loss is the lowest so far, and keep that one.
  bool keep_best = true;
  /// For saving, and for `resume`.
  ViewKind view = ViewKind::sharded;
  /// Training goes on while the files are written. See `BackgroundSaver`.
  bool in_background = false;
  /// Given to each save.
  SaveOptions saving{};
};

/// Saves a training's whole state as `folder`/step-N, after the other callbacks have run.
class Checkpoints final : public TrainerCallback {
 public:
  /// Collective. Makes the folder if need be, and clears what killed saves left in it.
  Checkpoints(AnyGroup const& group, std::filesystem::path const& folder,
              CheckpointOptions const& options = {})
      : options_{agreed(group, options)},
        folder_{group,
                folder,
                {.last = options.keep_last,
                 .best_by = options.keep_best ? detail::validation_loss_name : ""}} {}

  /// For finding the newest or the best checkpoint. It lasts as long as this callback.
  [[nodiscard]] RunFolder& folder() { return folder_; }

  /// Collective. Loads the newest checkpoint, if there is one, and returns its step. Call it after
  /// adding all callbacks, and before `train`.
  std::optional<Index> resume(Training& training) {
    std::optional<Index> const newest = folder_.newest();
    if (newest) training.load(folder_.path_of(*newest), options_.view);
    return newest;
  }

  [[nodiscard]] int order() const override { return 100; }

  State state() override { return value("checkpoints.lowest_loss", lowest_loss_); }

  /// Collective.
  /// @throws UsageError if the folder has a later step, behind which this run's would hide.
  void train_begin(Training& training) override {
    saved_ = training.step();
    std::optional<Index> const newest = folder_.newest();
    if (newest.value_or(0) <= saved_) return;
    throw UsageError(detail::quote_path(folder_.path_of(newest.value_or(0))),
                     " is from an earlier run, and is past step ", saved_,
                     ". Call `resume` to go on from it, move it away, or use another folder.");
  }

  /// Collective. Saves if it is due or the best so far, and throws what a background save threw.
  void step_end(Training& training) override {
    double const loss = training.validation_loss().value_or(lowest_loss_);
    bool const is_best = options_.keep_best && is_finite(loss) && loss < lowest_loss_;
    if (is_best) lowest_loss_ = loss;
    if (is_best || (options_.every > 0 && training.step() % options_.every == 0))
      return save(training);
    static_cast<void>(folder_.is_done());  // a failed background save ends the run now
  }

  /// Collective. Makes any last save, and waits until all are written.
  void train_end(Training& training) override {
    if ((options_.at_end || training.was_stopped()) && training.step() != saved_) save(training);
    folder_.wait();
  }

 private:
  static CheckpointOptions agreed(AnyGroup const& group, CheckpointOptions options) {
    group.host().agree(
        "the options of checkpoints",
        detail::concat("every ", options.every, "\nat_end ", options.at_end, "\nkeep_best ",
                       options.keep_best, "\nin_background ", options.in_background));
    if (options.every >= 0) return options;
    throw UsageError("cannot save every ", options.every, " steps. Use 0 for never.");
  }

  void save(Training& training) {
    saved_ = training.step();
    State const state = training.state(options_.view);
    options_.in_background ? folder_.save_in_background(saved_, state, options_.saving)
                           : folder_.save(saved_, state, options_.saving);
  }

  CheckpointOptions options_;
  RunFolder folder_;
  Index saved_ = 0;
  double lowest_loss_ = std::numeric_limits<double>::max();
};

}  // namespace shardlib
