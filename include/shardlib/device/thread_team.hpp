#pragma once

#include <shardlib/device/cpu.hpp>

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace shardlib::detail {

/// Threads that sleep between kernels, so that the engine's own can have the cores.
class ThreadTeam final : public Team {
 public:
  explicit ThreadTeam(int threads) : Team{threads} {
    try {
      for (int part = 1; part < threads; ++part)
        helpers_.emplace_back([this, part] { serve(part); });
    } catch (std::system_error const& error) {
      dismiss();
      throw SystemError("cannot start ", threads, " threads: ", error.what(), ". Use fewer.");
    }
  }
  ~ThreadTeam() { dismiss(); }

  /// A stream whose kernels this team runs.
  [[nodiscard]] Cpu::StreamRef stream() { return Access::make<Cpu::StreamRef>(*this); }

  void run(Callback<void(int)> work) override {
    std::lock_guard const one_caller{turn_};
    std::unique_lock lock{mutex_};
    work_ = &work;
    unfinished_ = size() - 1;
    ++round_;
    lock.unlock();
    begun_.notify_all();
    work(0);
    lock.lock();
    finished_.wait(lock, [&] { return unfinished_ == 0; });
  }

 private:
  void serve(int part) {
    std::unique_lock lock{mutex_};
    for (std::uint64_t served = 0;; ++served) {
      begun_.wait(lock, [&] { return round_ != served; });
      if (work_ == nullptr) return;
      lock.unlock();
      (*work_)(part);
      lock.lock();
      if (--unfinished_ == 0) finished_.notify_one();
    }
  }

  void dismiss() {
    {
      std::lock_guard const lock{mutex_};
      work_ = nullptr;
      ++round_;
    }
    begun_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  std::mutex turn_;
  std::mutex mutex_;
  std::condition_variable begun_;
  std::condition_variable finished_;
  /// The round's work. Null tells the helpers to end.
  Callback<void(int)> const* work_ = nullptr;
  std::uint64_t round_ = 0;
  int unfinished_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace shardlib::detail
