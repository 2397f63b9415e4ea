#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/parallel/pipeline_plan.hpp>
#include <shardlib/parallel/pipeline_simulation.hpp>
#include <shardlib/parallel/stage_work.hpp>

#include <cstddef>
#include <memory>

namespace shardlib {

/// The bytes that cross a boundary for a micro-batch: the activation in `Pass::forward`, and its
/// gradient in `Pass::backward`. Boundary b lies between stages b and b + 1. Every rank of the line
/// is asked about every boundary, and gives the same answer, which may be 0.
using MessageBytes = Callback<std::size_t(Index micro_batch, int boundary, Pass pass)>;

/// Runs a schedule on one line of ranks: it calls the engine, and moves activations and their
/// gradients between the stages. A run allocates nothing.
///
/// Move-only, and for one thread at a time. Its runs may be on any streams. If the engine throws,
/// messages are left half way, so the job is over.
template <class Place = Cpu>
class Pipeline {
 public:
  /// The engine's forward or backward of one stage.
  using Compute = Callback<void(StageWork const&)>;

  /// Collective. Rank r of `line` is place r, and `capacity` is the most bytes of one message.
  /// @throws MismatchError if ranks differ in the schedule or the capacity.
  Pipeline(Group<Place> const& line, PipelineSchedule schedule, std::size_t capacity);
  /// @{
  /// Memory is freed after the runs that are queued.
  Pipeline(Pipeline&& other) noexcept;
  Pipeline& operator=(Pipeline&& other) noexcept;
  ~Pipeline();
  /// @}

  /// Collective, in the order of `stream`. Runs this rank's actions for the first `micro_batches`
  /// of the schedule's. Ranks that the engine's own collectives join must give the same number.
  /// A GPU's host never waits in it.
  /// @throws UsageError, before anything is queued, if those are too many or a message is too long.
  /// @throws MismatchError if ranks differ in the count or the sizes. On GPUs the step finds that.
  void run(Index micro_batches, MessageBytes bytes, Compute forward, Compute backward,
           StreamRef<Place> stream = {});

  /// Collective. Forwards only, as for evaluation or sampling. It takes any number of
  /// micro-batches, whatever the schedule, and each stage sees them in rising order. No step
  /// follows to check it, so a GPU's host waits at the start, while ranks compare their runs.
  void run_forward(Index micro_batches, MessageBytes bytes, Compute forward,
                   StreamRef<Place> stream = {});

  /// As it was given.
  [[nodiscard]] PipelineSchedule const& schedule() const;
  /// The memory that it holds; see `pipeline_bytes`.
  [[nodiscard]] std::size_t bytes() const;

 private:
  class Runner;
  std::unique_ptr<Runner> runner_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/pipeline.ipp>
#endif
