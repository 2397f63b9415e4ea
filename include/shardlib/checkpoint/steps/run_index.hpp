#pragma once

#include <shardlib/checkpoint/state.hpp>
#include <shardlib/storage/file.hpp>
#include <shardlib/storage/file_lock.hpp>

#include <map>
#include <optional>
#include <set>
#include <string>

namespace shardlib::detail {

/// A run folder as one rank sees it.
class RunIndex {
 public:
  RunIndex(Path folder, KeepOptions keep);
  [[nodiscard]] Path path_of(Index step) const;
  void prepare();

  /// Takes the folder for this job, unless it has it, and clears what killed saves left.
  /// @throws FileError if another job has it.
  void hold(Family& job);

  /// Throws if a save would replace what another job has saved meanwhile.
  void require_own(Index step) const;
  [[nodiscard]] std::optional<Index> newest();

  /// The step with the best score. A damaged checkpoint counts unless `sound_only`, so that its
  /// load says what is wrong.
  [[nodiscard]] std::optional<Index> best(bool sound_only = false) const;

  /// Throws unless the state has the number that `best_by` names.
  void require_score(AnyGroup const& group, State const& state) const;

  /// Deletes what need not be kept. It counts only whole checkpoints, and deletes no folder that
  /// holds anything else. Later steps are from before a rollback, and are left alone. Unless the
  /// last one `is_proven`, or while its run overflows, the last healthy one stays too.
  void prune(Index just_saved, bool is_proven) const;

 private:
  static constexpr std::string_view prefix = "step-";

  static std::optional<Index> step_of(std::string_view name);
  static std::optional<double> number_in(std::string const& text);
  static void require_all_files(Path const& path);
  static bool passes(void (*check)(Path const&), Path const& path);
  [[nodiscard]] std::set<Index> steps() const;

  /// A checkpoint's `best_by` value, with the sign that makes higher better.
  [[nodiscard]] std::optional<double> score_of(Index step) const;
  [[nodiscard]] std::optional<double> read_score(Index step) const;

  /// Whether its optimizers' last step had a finite gradient.
  [[nodiscard]] bool seems_healthy(Index step) const;

  Path folder_;
  KeepOptions keep_;
  std::shared_ptr<FileLock> lock_;
  /// The steps that were there at the last look, and those that another job added between then
  /// and the start of this job's hold.
  std::set<Index> seen_;
  std::set<Index> foreign_;
  /// What prunes have read, so that a save does not cost more for each checkpoint that is kept.
  mutable std::set<Index> found_whole_;
  mutable std::map<Index, std::optional<double>> scores_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/run_index.ipp>
#endif
