#pragma once

#include <shardlib/optim/weight_copy.hpp>

#include <limits>
#include <optional>

namespace shardlib {

/// What a `BestState` keeps. Every rank gives the same.
struct BestStateOptions {
  /// A narrower one halves the memory, and rounds the snapshot.
  DType dtype = DType::float32;
  /// Set it for a metric such as accuracy. By default the metric is a loss.
  bool higher_is_better = false;
};

/// A snapshot of a source's weights and buffers at their best, sharded like them, in host memory.
/// Offer it the EMA's weights by calling `offer` inside the EMA's `swapped_in`.
///
/// It is a `ShardSource`, of "NAME.best" for each tensor and of "best.score". Under `FullView`
/// those are whole tensors.
template <class Place = Cpu>
class BestState : public detail::WeightCopy<Place> {
 public:
  /// Collective. Until an offer is taken, it holds the source's present values. The source must
  /// outlive it.
  explicit BestState(GroupSourceRef<Place> const& source, BestStateOptions const& options = {});

  /// Collective. Takes a snapshot if rank 0's metric is finite and as good as all earlier ones, or
  /// if there is no metric, and says whether it did. All ranks give a metric, or none does. With
  /// one, the host waits for `stream`, on which the copy is then queued.
  bool offer(std::optional<double> metric, StreamRef<Place> stream = {});

  /// The best so far, if any was offered. It waits for `stream`, and is not collective.
  [[nodiscard]] std::optional<double> metric(StreamRef<Place> stream = {}) const;

 private:
  static constexpr double worst = std::numeric_limits<double>::max();
  [[nodiscard]] bool is_used() const override { return has_taken_; }

  double sign_;
  /// Lower is better.
  double* score_;
  bool has_taken_ = false;
};

/// The placement is the source's.
template <ShardSource Source>
BestState(Source&, BestStateOptions const& = {}) -> BestState<typename Source::Place>;

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/best_state.ipp>
#endif
