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

  /// Comes before a save. Throws if it would replace what another job has saved meanwhile.
  void require_own(Index step) const;
  [[nodiscard]] std::optional<Index> newest();

  /// A damaged one is not passed over unless `sound_only`: its load says what is wrong.
  [[nodiscard]] std::optional<Index> best(bool sound_only = false) const;

  /// Comes before a save, so that a refusal changes nothing.
  void require_score(AnyGroup const& group, State const& state) const;

  /// Counts only whole checkpoints, and deletes no folder that holds anything else. Later steps are
  /// from before a rollback, and are left alone.
  /// Unless the last one `is_proven`, or while its run overflows, the last healthy one stays too.
  void prune(Index just_saved, bool is_proven) const;

 private:
  static constexpr std::string_view prefix = "step-";

  static std::optional<Index> step_of(std::string_view name);
  static std::optional<double> number_in(std::string const& text);
  static void require_all_files(Path const& path);
  static bool passes(void (*check)(Path const&), Path const& path);
  [[nodiscard]] std::set<Index> steps() const;

  /// Higher is better.
  [[nodiscard]] std::optional<double> score_of(Index step) const;
  [[nodiscard]] std::optional<double> read_score(Index step) const;

  /// Whether its optimizers' last step had a finite gradient.
  [[nodiscard]] bool seems_healthy(Index step) const;

  Path folder_;
  KeepOptions keep_;
  std::shared_ptr<FileLock> lock_;
  /// The steps that were there at the last look, and those that had joined them when the hold
  /// began.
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
