#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>

#include "cuda_double/control.hpp"
#include "cuda_double/engine/handles.hpp"
#include "cuda_double/engine/memory.hpp"
#include "cuda_double/engine/report.hpp"
#include "cuda_double/engine/scheduler.hpp"

namespace cuda_double {

struct Event {
  int device = 0;
  bool timed = true;
  Mark recorded{};
};

/// The GPU of this process. It is made on first use and never destroyed, since static destructors
/// may still free buffers.
struct Process {
  /// Reads the CUDA_DOUBLE_* environment variables.
  Process();

  /// Null for a handle that was destroyed or never made.
  [[nodiscard]] std::shared_ptr<Stream> find_stream(cudaStream_t handle) const;

  /// One query: whether `goal` is reached, after running what can be run towards it.
  bool poll(Marks const& goal);
  /// One host wait, on behalf of the API function `caller`.
  void wait(Marks const& goal, char const* caller);
  /// Lets other threads in between tries. Ends the process if nothing advances for a minute.
  void block_until(std::function<bool()> const& done, char const* caller);

  std::recursive_mutex mutex;
  Scheduler scheduler;
  Memory memory;
  Handles<cudaStream_t, Stream> streams;
  Handles<cudaEvent_t, Event> events;
  Counters counters;
  Durations durations;
  bool is_lagging = false;    ///< See `cost_of`.
  bool prints_waits = false;  ///< When its last communicator is destroyed.
  std::function<void(std::type_info const&)> after_kernel;
  int device_count = 8;
  std::mt19937_64 host_dice;  // Apart from the scheduler's, whose rolls depend on peers' timing.

 private:
  /// Counts a query of `mark`, and returns how many there have been since work was last queued.
  int count_query(Mark const& mark);

  std::map<std::pair<Stream const*, std::uint64_t>, int> queries_;
  std::uint64_t issued_at_query_ = 0;
};

/// The calling thread's device.
int& current_device();

/// The span of one API call: it holds the lock, and hides device memory again on the way out.
class Call {
 public:
  Call();
  ~Call();
  Call(Call const&) = delete;
  Call& operator=(Call const&) = delete;

  Process& operator*() const { return process_; }
  Process* operator->() const { return &process_; }

 private:
  InsideDouble inside_;
  Process& process_;
  std::scoped_lock<std::recursive_mutex> lock_;
};

}  // namespace cuda_double
