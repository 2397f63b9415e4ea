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
  /// How many of the newest checkpoints stay. Zero keeps them all.
  int keep_last = 5;
  /// Also save whenever the validation loss is the lowest so far, and keep that one.
  bool keep_best = true;
  /// The view for saving and for `resume`. By default it is the model's own choice.
  std::optional<ViewKind> view{};
  /// Training goes on while the files are written. See `BackgroundSaver`.
  bool in_background = false;
  /// The options of each save.
  SaveOptions saving{};
};

/// Saves a training's whole state as `folder`/step-N, after the other callbacks have run.
class Checkpoints final : public TrainerCallback {
 public:
  /// Collective. Makes the folder if need be.
  Checkpoints(AnyGroup const& group, std::filesystem::path const& folder,
              CheckpointOptions const& options = {});

  /// For finding the newest or the best checkpoint. It lasts as long as this callback.
  [[nodiscard]] RunFolder& folder() { return folder_; }

  /// Collective. Loads the newest checkpoint, if there is one, and returns its step.
  std::optional<Index> resume(Training& training);

  [[nodiscard]] int order() const override { return 100; }
  /// The next step that it saves, or the very next while the last save is not done with.
  [[nodiscard]] SHARDLIB_BODY Index next_pause(Index step) const override;

  SHARDLIB_BODY State state() override;

  /// Collective. Holds the folder, if there are steps left to take.
  /// @throws FileError if another job holds it, or the state is past a limit of the format.
  /// @throws UsageError if the folder has a later step, behind which this run's would hide.
  SHARDLIB_BODY void train_begin(Training& training) override;

  /// Collective. Saves if it is due or the best so far, and throws what a background save threw.
  SHARDLIB_BODY void step_end(Training& training) override;

  /// Collective. Makes any last save, and waits until all are written.
  SHARDLIB_BODY void train_end(Training& training) override;

 private:
  static CheckpointOptions agreed(AnyGroup const& group, CheckpointOptions options);
  void save(Training& training);
  void confirm(Training const& training);

  CheckpointOptions options_;
  RunFolder folder_;
  Index saved_ = 0;
  bool is_writing_ = false;
  /// The last checkpoint, while the one before it stays until a step shows that its weights are
  /// healthy.
  std::optional<Index> unproven_;
  double lowest_loss_ = std::numeric_limits<double>::max();
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/checkpoints.ipp>
#endif
