#pragma once

#include <shardlib/checkpoint/save.hpp>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <exception>
#include <functional>
#include <memory>
#include <thread>

namespace shardlib {

/// Saves while training goes on. `save` copies this rank's share to host memory, which is kept for
/// the next time, and a thread writes it.
///
/// That thread makes no collective call. Each rank leaves a receipt in the staging folder, and rank
/// 0's thread publishes the checkpoint when it has seen them all. A failure is thrown on every rank
/// by the next call. Call `wait` before the job ends.
class BackgroundSaver {
 public:
  /// Not collective, and allocates no snapshot yet. A stream given with the group must outlive it.
  explicit BackgroundSaver(AnyGroup group) : group_{std::move(group)} {}
  BackgroundSaver(BackgroundSaver const&) = delete;
  BackgroundSaver& operator=(BackgroundSaver const&) = delete;

  /// Ends this rank's writing. Rank 0 gives the others a minute more, unless an exception is on its
  /// way. There is no caller left to tell of a lost checkpoint, so it says so on stderr.
  ~BackgroundSaver() {
    if (!job_) return;
    join(std::chrono::seconds{std::uncaught_exceptions() > 0 ? 1 : 60});
    if (!failure_ && (is_published_ || group_.rank() != 0)) return;
    std::fprintf(stderr, "shardlib: the background save to %s did not finish: %s\n",
                 detail::quote_path(folder_).c_str(),
                 failure_ ? failure_->message.c_str() : "other ranks' files are missing.");
  }

  /// Collective. Waits for the last save, takes a snapshot and returns. The state may then change.
  /// `then` runs on rank 0, perhaps on another thread, once the checkpoint is published. What it
  /// throws counts as a failure of the save, but the checkpoint stays.
  void save(std::filesystem::path const& folder, State const& state,
            SaveOptions const& options = {}, std::function<void()> then = {}) {
    wait();
    try {
      detail::run_to_the_end(group_.host(), [&] {
        auto job = std::make_unique<detail::SaveJob>(group_, folder, state, options);
        group_.host().together("the memory for a snapshot",
                               [&] { reserve(job->snapshot_bytes()); });
        job->snapshot(group_, static_cast<std::byte*>(snapshot_.get()));
        job_ = std::move(job);
      });
    } catch (...) {
      job_.reset();
      throw;
    }
    folder_ = folder;
    then_ = std::move(then);
    start();
  }

  /// Collective. Whether the last save is published. If a rank has failed, it is `wait`.
  [[nodiscard]] bool is_done() {
    if (!job_) return true;
    auto const all = group_.host().all_gather("the progress of a save", progress_.load());
    bool const has_failed = std::ranges::count(all, Progress::failed) > 0;
    if (!has_failed && std::ranges::count(all, Progress::running) > 0) return false;
    wait();
    return true;
  }

  /// Collective. Returns when the last save is published.
  /// @throws on every rank, what made it fail on any. Earlier checkpoints are whole.
  void wait() {
    if (!job_) return;
    join(std::chrono::seconds{0});
    HostChannel const host = group_.host();
    detail::run_to_the_end(host, [&] {
      std::unique_ptr<detail::SaveJob> const job = std::move(job_);
      host.together("the writing of a checkpoint", [&] {
        if (failure_) failure_->raise();
      });
      host.together("the commit of a checkpoint", [&] {
        if (group_.rank() == 0 && !is_published_) publish(*job);
      });
    });
  }

 private:
  using Clock = std::chrono::steady_clock;

  enum class Progress : std::uint8_t { running, done, failed };

  void reserve(std::size_t bytes) {
    if (bytes <= snapshot_bytes_) return;
    snapshot_.reset();
    snapshot_bytes_ = 0;
    snapshot_ = state_of(group_).allocate_on_host(bytes);
    snapshot_bytes_ = bytes;
  }

  void start() {
    failure_.reset();
    is_published_ = false;
    give_up_at_ = Clock::time_point::max();
    progress_ = Progress::running;
    recording_failure(
        [&] { thread_ = std::thread{[this] { recording_failure([&] { work(); }); }}; });
  }

  void recording_failure(detail::Callback<void()> step) {
    try {
      step();
    } catch (...) {
      failure_ = detail::Failure::current();
      progress_ = Progress::failed;
    }
  }

  void work() {
    job_->write_snapshot();
    if (group_.rank() != 0) {
      detail::File::create(receipt(*job_, group_.rank()));
    } else if (await_receipts()) {
      publish(*job_);
    }
    progress_ = Progress::done;
  }

  static detail::Path receipt(detail::SaveJob const& job, int rank) {
    return job.folder() / detail::concat(".written-", rank);
  }

  /// Training is not held up, so this has no deadline until `join` gives it one.
  [[nodiscard]] bool await_receipts() const {
    for (int rank = 1; rank < group_.size(); ++rank) {
      while (!detail::is_present(receipt(*job_, rank))) {
        if (Clock::now() >= give_up_at_.load()) return false;
        std::this_thread::sleep_for(std::chrono::milliseconds{5});
      }
    }
    return true;
  }

  void publish(detail::SaveJob& job) {
    for (int rank = 1; rank < group_.size(); ++rank) {
      if (::unlink(receipt(job, rank).c_str()) != 0) detail::fail_to("remove", receipt(job, rank));
    }
    job.commit();
    is_published_ = true;
    job.tidy();
    if (then_) then_();
  }

  void join(std::chrono::seconds patience) {
    give_up_at_ = Clock::now() + patience;
    if (thread_.joinable()) thread_.join();
  }

  AnyGroup group_;
  detail::Allocation snapshot_;
  std::size_t snapshot_bytes_ = 0;
  std::filesystem::path folder_;
  std::function<void()> then_;
  std::unique_ptr<detail::SaveJob> job_;
  // The thread's until it is joined.
  std::optional<detail::Failure> failure_;
  bool is_published_ = false;
  std::atomic<Progress> progress_ = Progress::done;
  std::atomic<Clock::time_point> give_up_at_;
  std::thread thread_;
};

}  // namespace shardlib
