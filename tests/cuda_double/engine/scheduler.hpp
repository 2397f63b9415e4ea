#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "cuda_double/control.hpp"
#include "cuda_double/engine/stream.hpp"

namespace cuda_double {

/// Decides when queued operations run. Every order it takes is one that a GPU may take; among
/// those, it prefers the ones least like the order of issue.
class Scheduler {
 public:
  Scheduler();

  void set_schedule(Schedule schedule, std::uint64_t seed);
  void starve(int stream_index);

  std::shared_ptr<Stream> create_stream(int device, bool synchronizes_with_null);
  [[nodiscard]] std::shared_ptr<Stream> const& null_stream() const { return null_stream_; }
  [[nodiscard]] std::shared_ptr<Stream> const& per_thread_stream() const { return per_thread_; }
  [[nodiscard]] int streams_created() const { return streams_created_; }

  /// Returns the end of `operation`, which the schedule may already have run.
  Mark enqueue(std::shared_ptr<Stream> const& stream, Operation operation);
  Mark enqueue_task(std::shared_ptr<Stream> const& stream, std::function<void()> task,
                    double seconds = 0);

  /// What a synchronize of one stream, or of the whole device, waits for.
  [[nodiscard]] Marks work_of(std::shared_ptr<Stream> const& stream) const;
  [[nodiscard]] Marks all_work() const;

  /// Runs towards `goal` as far as other ranks allow, and says whether it got there.
  bool pursue(Marks const& goal);
  void serve_peers();

  /// The operations that have been queued so far.
  [[nodiscard]] std::uint64_t issued() const { return issued_; }
  /// Grows whenever any operation advances.
  [[nodiscard]] std::uint64_t steps() const { return steps_; }

  /// The operations that other ranks are blocked on. A rank that is itself blocked runs them, or
  /// laziness would deadlock programs that a GPU runs.
  std::function<Marks()> awaited_by_peers = [] { return Marks{}; };

 private:
  using Streams = std::vector<Stream*>;

  [[nodiscard]] Marks legacy_predecessors(Stream const& stream) const;
  [[nodiscard]] bool is_held(Stream const& stream) const { return held_index_ == stream.index; }

  void run_after_enqueue();
  void begin_stretch();
  bool step_towards(Marks const& goal);
  bool step_any_unheld();
  bool step_first_of(Streams candidates);
  bool step(Stream& stream);
  bool others_may_soon_overtake();

  std::vector<std::shared_ptr<Stream>> streams_;
  std::shared_ptr<Stream> null_stream_;
  std::shared_ptr<Stream> per_thread_;
  int streams_created_ = 0;
  std::uint64_t issued_ = 0;
  std::uint64_t steps_ = 0;
  bool stepping_ = false;

  Schedule schedule_ = Schedule::lazy;
  std::optional<int> held_index_;
  std::mt19937_64 dice_;
  std::uint64_t stretch_end_ = 0;  // The random schedule changes character at this issue count.
  std::uint64_t pace_ = 0;         // In quarters: its chance of one more step after an enqueue.
};

}  // namespace cuda_double
