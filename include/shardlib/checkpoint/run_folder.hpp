#pragma once

#include <shardlib/checkpoint/background.hpp>

#include <filesystem>
#include <memory>
#include <optional>

namespace shardlib {

namespace detail {
class RunIndex;
}  // namespace detail

/// How `RunFolder::add` saves a checkpoint.
struct AddOptions {
  /// Return as soon as the state is copied, as `save_in_background` does.
  bool in_background = false;
  /// Turn it off if no step has yet shown that the weights are healthy. Pruning then keeps an
  /// earlier checkpoint too, until `confirm`.
  bool is_proven = true;
};

/// The checkpoints of one run, in folders called step-N. All calls but `path_of` are collective,
/// and all but that and `is_done` first wait for a background save.
class RunFolder {
 public:
  /// Makes the folder if need be, and changes nothing in it, so any number of jobs can read it.
  RunFolder(AnyGroup const& group, std::filesystem::path const& folder,
            KeepOptions const& keep = {});

  /// Where that step's checkpoint is or would be. It does not look at the disk.
  /// @throws UsageError for a negative step.
  [[nodiscard]] std::filesystem::path path_of(Index step) const;

  /// The highest step, if there is any.
  /// @throws FileError if that checkpoint is damaged. An earlier one is never taken in silence.
  [[nodiscard]] std::optional<Index> newest();

  /// The step with the best `KeepOptions::best_by`, the later of equals, if any has that number.
  [[nodiscard]] std::optional<Index> best();

  /// Keeps other jobs from saving here for as long as this lives, and clears what killed saves
  /// left. The first save does so anyway.
  /// @throws FileError if another job holds the folder, or it cannot be written.
  void hold();

  /// Saves, and only then deletes what need not be kept.
  /// @throws UsageError, before anything is written, if the state has no number called `best_by`.
  void save(Index step, State const& state, SaveOptions const& options = {});

  /// Saves as a `BackgroundSaver` does, and deletes once that is published.
  void save_in_background(Index step, State const& state, SaveOptions const& options = {});

  /// The general form of `save` and `save_in_background`.
  void add(Index step, State const& state, SaveOptions const& options, AddOptions const& how);

  /// Says that a checkpoint that was added unproven is healthy, and prunes what was kept for it.
  void confirm(Index step);

  /// Whether the last background save is published. It throws what made that fail.
  [[nodiscard]] bool is_done();
  /// Returns when the last background save is published, or throws on every rank what made it fail.
  /// Call it before the job ends.
  void wait();

 private:
  static constexpr std::string_view what = "a run folder";

  /// Runs `work` on rank 0. Only it looks at the folder, so all get one answer or one error.
  void on_first(Callback<void()> work);
  std::optional<Index> ask(Callback<std::optional<Index>()> question);

  AnyGroup group_;
  std::shared_ptr<detail::RunIndex> index_;
  BackgroundSaver saver_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/run_folder.ipp>
#endif
