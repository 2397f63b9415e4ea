#pragma once

#include <shardlib/comm/group.hpp>

namespace shardlib {

/// What a step found and did. It is the same on every rank, and lives in the placement's memory.
struct StepReport {
  /// Updates so far. A skipped step is not one.
  Index updates;
  /// The rate of the last update, outside any parameter group.
  double lr;
  /// The weighted mean of the micro-batches' losses, where they were given.
  double loss;
  double total_weight;
  /// Of the mean gradient, before clipping.
  double grad_norm;
  /// What clipping multiplied the gradient by.
  double clip_factor;
  /// Nothing was updated: the norm was not finite, no rank had data, or the caller discarded.
  bool skipped;
};

/// A report that the host has not waited for. Read it before its optimizer or clipper runs again.
template <class Place>
class PendingReport {
 public:
  PendingReport(Group<Place> const& group, StepReport const* report, StreamRef<Place> stream)
      : group_{&group}, report_{report}, stream_{stream} {}

  /// Waits for the stream, within the group's deadline. It is not collective.
  [[nodiscard]] StepReport read() const {
    StepReport report{};
    detail::read_back(*group_, &report, report_, sizeof(report), stream_);
    return report;
  }

 private:
  Group<Place> const* group_;
  StepReport const* report_;
  StreamRef<Place> stream_;
};

}  // namespace shardlib
