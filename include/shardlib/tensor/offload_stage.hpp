#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/device/task_table.hpp>
#include <shardlib/tensor/offload_plan.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <array>
#include <memory>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The two buffers that a source's offloaded arrays stream through, and a stream for each direction
/// of PCIe. All passes over the source share it. See Note [Offloading].
template <class Place>
class OffloadStage {
 public:
  /// It is ready once the group's stream has been waited for.
  OffloadStage(Group<Place> const& group, std::size_t offloaded_bytes)
      : group_{group},
        memory_{local_buffer<std::byte>(
            group, static_cast<Index>(offload_buffers_bytes(offloaded_bytes)))},
        last_use_{group.stream()} {}

  /// An empty plan, for tasks with up to so many pinned arrays.
  [[nodiscard]] OffloadPlan plan(std::size_t arrays) const {
    return {{memory_.data(), memory_.bytes()}, arrays};
  }

  /// Runs a pass in the order of `stream`, on which `compute(chunk)` queues a chunk's kernels. The
  /// host does not wait.
  void run(OffloadPlan const& plan, StreamRef<Place> stream, Callback<void(std::size_t)> compute) {
    StreamRef<Place> const inward = inward_;
    StreamRef<Place> const outward = outward_;
    order_after(inward, stream, handed_over_);  // earlier work writes the arrays
    for (std::size_t chunk = 0; chunk < plan.chunk_count(); ++chunk) {
      auto& emptied = emptied_[chunk % 2];
      inward.wait(emptied);  // the buffer still holds an earlier chunk
      for (auto const& [host, staged, bytes, use] : plan.copies_of(chunk)) {
        if (use != ArrayUse::overwrite) Place::copy(staged, host, bytes, inward);
      }
      order_after(stream, inward, handed_over_);  // the kernels read what has come in
      compute(chunk);
      order_after(outward, stream, handed_over_);  // what they have written goes out
      for (auto const& [host, staged, bytes, use] : plan.copies_of(chunk)) {
        if (use != ArrayUse::read) Place::copy(host, staged, bytes, outward);
      }
      emptied.record(outward);
    }
    order_after(stream, outward, handed_over_);  // later work reads the arrays
    last_use_.record(stream);
  }

 private:
  Group<Place> group_;
  Buffer<std::byte, Place> memory_;
  typename Place::Stream inward_;
  typename Place::Stream outward_;
  typename Place::Event handed_over_;
  std::array<typename Place::Event, 2> emptied_;
  LastUse<Place> last_use_;
};

template <class Place>
using SharedStage = std::shared_ptr<OffloadStage<Place>>;

/// Null unless the source is an offloaded model.
template <class Place>
SharedStage<Place> stage_of(SourceStatus const& status) {
  return std::static_pointer_cast<OffloadStage<Place>>(status.offload_stage);
}

/// A `TaskTable` whose pinned arrays stream through a stage. Without one it is just that table.
template <class Formula, class Place>
class StreamedTasks {
 public:
  StreamedTasks() = default;
  /// A task has at most `arrays` pinned arrays.
  StreamedTasks(SharedStage<Place> stage, std::size_t arrays)
      : stage_{std::move(stage)}, plan_{stage_ ? stage_->plan(arrays) : OffloadPlan{}} {}

  /// `formula_of` gives the formula for a section of the task.
  void add(Index count, Callback<Formula(OffloadPlan::Section&)> formula_of) {
    plan_.add(count, [&](OffloadPlan::Section& section) {
      tables_.resize(section.chunk + 1);
      tables_.back().add(formula_of(section), section.count);
    });
  }

  /// Call it once, after the last `add`. It is ready once the group's stream has been waited for.
  void upload(Group<Place> const& group) {
    for (auto& table : tables_) table.upload(group.stream(), group.allocator());
  }

  /// `launch` queues a chunk's kernels on `stream`. There is at least one chunk.
  void run(StreamRef<Place> stream, Callback<void(TaskList<Formula> const&)> launch) const {
    auto const compute = [&](std::size_t chunk) { launch(tables_[chunk].list()); };
    plan_.has_copies() ? stage_->run(plan_, stream, compute) : compute(0);
  }

  /// The same, with `for_each_pack`.
  void run(StreamRef<Place> stream) const {
    run(stream, [&](TaskList<Formula> const& list) { Loops<Place>::for_each_pack(stream, list); });
  }

 private:
  SharedStage<Place> stage_;
  OffloadPlan plan_;
  std::vector<TaskTable<Formula, Place>> tables_ = std::vector<TaskTable<Formula, Place>>(1);
};

}  // namespace shardlib::detail
