#pragma once

#include <shardlib/checkpoint/save.hpp>
#include <shardlib/core/awake_clock.hpp>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

namespace shardlib {

namespace detail {
class SaveJob;
}  // namespace detail

/// Saves while training goes on. `save` copies this rank's share to host memory, which is kept for
/// the next time, and a thread writes it. A state with tables whose home is beyond memory is
/// written by `save` itself, and only published by the thread.
///
/// That thread makes no collective call. Each rank leaves a receipt in the staging folder, and rank
/// 0's thread publishes the checkpoint when it has seen them all. A failure is thrown on every rank
/// by the next call. Call `wait` before the job ends.
class BackgroundSaver {
 public:
  /// Not collective, and allocates no snapshot yet. A stream given with the group must outlive it.
  explicit BackgroundSaver(AnyGroup group);
  BackgroundSaver(BackgroundSaver const&) = delete;
  BackgroundSaver& operator=(BackgroundSaver const&) = delete;

  /// Ends this rank's writing. Rank 0 gives the others a minute more, unless an exception is on its
  /// way. There is no caller left to tell of a lost checkpoint, so it says so on stderr.
  ~BackgroundSaver();

  /// Collective. Waits for the last save, takes a snapshot and returns. The state may then change.
  /// `then` runs on rank 0, perhaps on another thread, once the checkpoint is published. What it
  /// throws counts as a failure of the save, but the checkpoint stays.
  void save(std::filesystem::path const& folder, State const& state,
            SaveOptions const& options = {}, std::function<void()> then = {});

  /// Collective. Whether the last save is published. It throws as `wait` does.
  [[nodiscard]] bool is_done();

  /// Collective. Returns when the last save is published.
  /// @throws on every rank, what made it fail on any. Earlier checkpoints are whole.
  void wait();

 private:
  using Clock = detail::AwakeClock;

  enum class Progress : std::uint8_t { running, done, failed };

  static constexpr std::string_view receipt_prefix = ".written-";

  void reserve(std::size_t bytes);
  void start();
  void recording_failure(Callback<void()> step);
  void work();
  static std::filesystem::path receipt(detail::SaveJob const& job, int rank);

  /// Waits until every other rank has written, and says whether they have. Training is not held
  /// up meanwhile, so there is no deadline until `join` sets one.
  [[nodiscard]] bool await_receipts() const;
  void publish(detail::SaveJob& job);
  void join(std::chrono::seconds patience);

  AnyGroup group_;
  detail::Allocation snapshot_;
  std::size_t snapshot_bytes_ = 0;
  std::filesystem::path folder_;
  std::function<void()> then_;
  std::unique_ptr<detail::SaveJob> job_;
  // Only the thread touches these two until it is joined.
  std::optional<detail::Failure> failure_;
  bool is_published_ = false;
  std::atomic<Progress> progress_ = Progress::done;
  std::atomic<Clock::time_point> give_up_at_;
  std::thread thread_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/background.ipp>
#endif
