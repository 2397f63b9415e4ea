#pragma once

#include <shardlib/optim/report.hpp>
#include <shardlib/optim/weight_copy.hpp>

namespace shardlib {

/// How an `Ema` follows the weights. Every rank gives the same.
struct EmaOptions {
  /// What each blend keeps of the average: 0 or more, and below 1.
  double decay = 0.999;
  /// Weigh the updates so far to a sum of one, so that the starting values leave no trace.
  bool unbiased = true;
  /// Blend after every this many updates.
  Index every = 1;
  /// On a GPU, keep it in pinned host memory even if the model is not offloaded.
  bool offload_to_host = false;
};

namespace detail {

struct EmaState {
  Index updates;
  double count;
  float rate;
};

struct PlanBlend {
  EmaOptions options;
  /// Null after an outside optimizer's update.
  StepReport const* report;
  EmaState* state;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    state->rate = 0;
    if ((report != nullptr && report->skipped) || ++state->updates % options.every != 0) return;
    state->count = state->count * options.decay + 1;
    state->rate = static_cast<float>(options.unbiased ? 1 / state->count : 1 - options.decay);
  }
};

}  // namespace detail

/// An exponential moving average of a source's weights and buffers, in fp32 and sharded like them.
/// Evaluate or export it inside `swapped_in`.
///
/// It is a `ShardSource`, of "NAME.ema" for each tensor, "ema.updates" and "ema.count".
template <class Place = Cpu>
class Ema : public detail::WeightCopy<Place> {
 public:
  /// Collective. It is a copy, which follows loads of the source until its first update. The source
  /// must outlive it.
  explicit Ema(GroupSourceRef<Place> const& source, EmaOptions const& options = {});

  /// Collective. Follows a step on its stream, unless it was skipped. The host does not wait.
  void update(PendingReport<Place> const& step) { blend(step.data(), step.stream()); }

  /// Collective. Follows an outside optimizer's update.
  void update(StreamRef<Place> stream = {}) { blend(nullptr, stream); }

  /// Collective. Starts again from the source's weights.
  void reset(StreamRef<Place> stream = {});

  /// Collective. Whether it has had an update since it was made or reset. The host waits.
  [[nodiscard]] bool is_used() const override;

 private:
  static GroupSourceRef<Place> checked(GroupSourceRef<Place> source, EmaOptions const& options);
  void blend(StepReport const* report, StreamRef<Place> stream);

  EmaOptions options_;
  detail::StreamedTasks<detail::Blend, Place>& tasks_;
  detail::EmaState* state_;
};

/// The placement is the source's.
template <ShardSource Source>
Ema(Source&, EmaOptions const& = {}) -> Ema<typename Source::Place>;

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/ema.ipp>
#endif
