#include <algorithm>
#include <utility>

#include "cuda_double/engine/scheduler.hpp"

namespace cuda_double {
namespace {

// How long a held stream lets a collective on another stream wait for its peers first. Without
// this, whether that collective's successors overtake would depend on which process is faster.
constexpr std::chrono::milliseconds starved_patience{20};
constexpr std::chrono::milliseconds random_patience{1};

bool is_runnable(Stream const& stream) {
  return !stream.pending.empty() && all_reached(stream.pending.front().after);
}

/// The streams whose next operation can run and stands between now and `goal`.
std::vector<Stream*> frontier(Marks const& goal) {
  std::vector<Stream*> needed;
  auto const need = [&](Marks const& marks) {
    for (Mark const& mark : marks) {
      if (mark.reached() || std::ranges::count(needed, mark.stream.get()) != 0) continue;
      needed.push_back(mark.stream.get());
    }
  };
  need(goal);
  for (std::size_t visited = 0; visited < needed.size();) {
    need(needed[visited++]->pending.front().after);
  }
  std::erase_if(needed, [](Stream const* stream) { return !is_runnable(*stream); });
  return needed;
}

}  // namespace

Scheduler::Scheduler()
    : null_stream_{std::make_shared<Stream>(Stream{.index = -1})},
      per_thread_{std::make_shared<Stream>(Stream{.index = -2, .synchronizes_with_null = true})} {
  streams_ = {null_stream_, per_thread_};
}

void Scheduler::set_schedule(Schedule schedule, std::uint64_t seed) {
  schedule_ = schedule;
  dice_.seed(seed);
  held_index_.reset();
  stretch_end_ = 0;
}

void Scheduler::starve(int stream_index) {
  schedule_ = Schedule::eager;
  held_index_ = stream_index;
}

std::shared_ptr<Stream> Scheduler::create_stream(int device, bool synchronizes_with_null) {
  std::erase_if(streams_, [](auto const& old) { return old->destroyed && old->pending.empty(); });
  return streams_.emplace_back(
      std::make_shared<Stream>(Stream{.index = streams_created_++,
                                      .device = device,
                                      .synchronizes_with_null = synchronizes_with_null}));
}

Marks Scheduler::legacy_predecessors(Stream const& stream) const {
  if (stream.synchronizes_with_null) return {tail_of(null_stream_)};
  Marks marks;
  if (&stream != null_stream_.get()) return marks;
  for (auto const& other : streams_) {
    if (other->synchronizes_with_null) marks.push_back(tail_of(other));
  }
  return marks;
}

Marks Scheduler::work_of(std::shared_ptr<Stream> const& stream) const {
  Marks marks = stream == null_stream_ ? legacy_predecessors(*stream) : Marks{};
  marks.push_back(tail_of(stream));
  return marks;
}

Marks Scheduler::all_work() const {
  Marks marks;
  for (auto const& stream : streams_) marks.push_back(tail_of(stream));
  return marks;
}

Mark Scheduler::enqueue(std::shared_ptr<Stream> const& stream, Operation operation) {
  for (Mark& mark : legacy_predecessors(*stream)) operation.after.push_back(std::move(mark));
  for (Mark const& mark : operation.after) {
    stream->finish_time = std::max(stream->finish_time, mark.time);
  }
  stream->finish_time += operation.seconds;
  operation.serial = ++issued_;
  stream->pending.push_back(std::move(operation));
  Mark end = tail_of(stream);
  if (Marks const& after = stream->pending.back().after; !all_awaited(after)) {
    stream->followed.emplace_back(end.position, after);
  }
  run_after_enqueue();
  return end;
}

Mark Scheduler::enqueue_task(std::shared_ptr<Stream> const& stream, std::function<void()> task,
                             double seconds) {
  auto run = [body = std::move(task)] {
    body();
    return Progress::finished;
  };
  return enqueue(stream, {.run = std::move(run), .seconds = seconds});
}

void Scheduler::run_after_enqueue() {
  if (schedule_ == Schedule::lazy) return;
  if (schedule_ == Schedule::random && issued_ >= stretch_end_) begin_stretch();
  while (schedule_ == Schedule::eager || dice_() % 4 < pace_) {
    if (!step_any_unheld()) return;
  }
}

void Scheduler::begin_stretch() {
  stretch_end_ = issued_ + (std::uint64_t{8} << dice_() % 7);
  pace_ = dice_() % 5;
  std::vector<int> in_use;
  for (auto const& stream : streams_) {
    bool const may_get_work = !stream->implicit() && !stream->destroyed;
    if (may_get_work || !stream->pending.empty()) in_use.push_back(stream->index);
  }
  held_index_ = in_use[dice_() % in_use.size()];
}

bool Scheduler::pursue(Marks const& goal) {
  while (!all_reached(goal)) {
    if (!step_towards(goal) && !step_towards(awaited_by_peers())) return false;
  }
  while (schedule_ == Schedule::eager && step_any_unheld()) {
  }
  return true;
}

void Scheduler::serve_peers() {
  while (step_towards(awaited_by_peers())) {
  }
}

bool Scheduler::step_towards(Marks const& goal) {
  if (schedule_ == Schedule::lazy) return step_first_of(frontier(goal));
  if (step_any_unheld()) return true;
  for (Stream* stream : frontier(goal)) {
    if (is_held(*stream)) return !others_may_soon_overtake() && step(*stream);
  }
  return false;
}

bool Scheduler::step_any_unheld() {
  Streams candidates;
  for (auto const& stream : streams_) {
    if (!is_held(*stream) && is_runnable(*stream)) candidates.push_back(stream.get());
  }
  return step_first_of(std::move(candidates));
}

bool Scheduler::step_first_of(Streams candidates) {
  if (schedule_ == Schedule::random) {
    std::shuffle(candidates.begin(), candidates.end(), dice_);
  } else {
    // Newest first, because a missing wait is harmless in the order of issue.
    std::ranges::sort(candidates, std::greater{},
                      [](Stream const* stream) { return stream->pending.front().serial; });
  }
  return std::ranges::any_of(candidates, [&](Stream* stream) { return step(*stream); });
}

bool Scheduler::step(Stream& stream) {
  if (stepping_) return false;  // A kernel, or the destructor of its captures, has called back in.
  Operation& operation = stream.pending.front();
  stepping_ = true;
  Progress const progress = operation.run ? operation.run() : Progress::finished;
  if (progress == Progress::advanced) operation.blocked_since.reset();
  if (progress == Progress::finished) {
    Operation const outlives_the_pop = std::move(operation);
    stream.pending.pop_front();
    ++stream.completed;
  }
  stepping_ = false;
  if (progress == Progress::blocked) return false;
  ++steps_;
  return true;
}

/// @pre No unheld stream can advance, so any that is runnable is waiting for peers.
bool Scheduler::others_may_soon_overtake() {
  auto const patience = schedule_ == Schedule::random ? random_patience : starved_patience;
  auto const now = Clock::now();
  bool soon = false;
  for (auto const& stream : streams_) {
    if (is_held(*stream) || !is_runnable(*stream)) continue;
    auto& since = stream->pending.front().blocked_since;
    if (!since) since = now;
    soon = soon || now - *since < patience;
  }
  return soon;
}

}  // namespace cuda_double
