#pragma once

#include <shardlib/checkpoint/background.hpp>
#include <shardlib/checkpoint/steps/run_index.hpp>

#include <filesystem>
#include <optional>

namespace shardlib {

/// The checkpoints of one run, in folders called step-N. All calls but `path_of` are collective,
/// and all but that and `is_done` first wait for a background save.
class RunFolder {
 public:
  /// Makes the folder if need be, and clears what killed saves left in it.
  RunFolder(AnyGroup const& group, std::filesystem::path const& folder,
            KeepOptions const& keep = {})
      : group_{group}, index_{folder, keep}, saver_{group} {
    on_first([&] { index_.prepare(); });
  }

  /// Where that step's checkpoint is or would be. It does not look at the disk.
  /// @throws UsageError for a negative step.
  [[nodiscard]] std::filesystem::path path_of(Index step) const { return index_.path_of(step); }

  /// The highest step, if there is any.
  /// @throws FileError if that checkpoint is damaged. An earlier one is never taken in silence.
  [[nodiscard]] std::optional<Index> newest() {
    return ask([&] { return index_.newest(); });
  }

  /// The step with the best `KeepOptions::best_by`, the later of equals, if any has that number.
  [[nodiscard]] std::optional<Index> best() {
    return ask([&] { return index_.best(); });
  }

  /// Saves, and only then deletes what need not be kept.
  /// @throws UsageError, before anything is written, if the state has no number called `best_by`.
  void save(Index step, State const& state, SaveOptions const& options = {}) {
    on_first([&] { index_.require_score(group_, state); });
    shardlib::save(group_, path_of(step), state, options);
    on_first([&] { index_.prune(step); });
  }

  /// The same, by a `BackgroundSaver`.
  void save_in_background(Index step, State const& state, SaveOptions const& options = {}) {
    on_first([&] { index_.require_score(group_, state); });
    saver_.save(path_of(step), state, options, [this, step] { index_.prune(step); });
  }

  /// Whether the last background save is published. It throws what made that fail.
  [[nodiscard]] bool is_done() { return saver_.is_done(); }
  /// Returns when the last background save is published, or throws on every rank what made it fail.
  /// Call it before the job ends.
  void wait() { saver_.wait(); }

 private:
  static constexpr std::string_view what = "a run folder";

  /// Only rank 0 looks at the folder, so all ranks get one answer or one error.
  void on_first(detail::Callback<void()> work) {
    wait();
    group_.host().together(what, [&] {
      if (group_.rank() == 0) work();
    });
  }

  std::optional<Index> ask(detail::Callback<std::optional<Index>()> question) {
    Index answer = -1;
    on_first([&] { answer = question().value_or(-1); });
    answer = group_.host().all_gather(what, answer).front();
    return answer < 0 ? std::nullopt : std::optional{answer};
  }

  AnyGroup group_;
  detail::RunIndex index_;
  BackgroundSaver saver_;
};

}  // namespace shardlib
