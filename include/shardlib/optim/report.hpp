#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/source_status.hpp>

namespace shardlib {

/// Why a step applied nothing although its gradients may be finite. Reading its report throws.
enum class StepFault : std::uint8_t {
  none,
  /// Ranks have made different calls, or have different rates or clips.
  ranks_differ,
  /// Sources that step together have weighed the micro-batches differently.
  weights_differ,
  /// On a GPU: tables that stepped alone took passes to weigh 1, and the model beside them did not.
  weights_ignored,
  /// On a GPU: some rank gave tables a weight that is negative or not finite.
  bad_weight,
};

/// What a step found and did. It is the same on every rank, and lives in the placement's memory.
struct StepReport {
  /// Updates so far. A skipped step is not one.
  Index updates;
  /// The rate of the last update, outside any parameter group.
  double lr;
  /// The weighted mean of the micro-batches' losses, where they were given.
  double loss;
  /// The sum of the micro-batches' weights over all ranks, by which the gradient is divided.
  double total_weight;
  /// What the engine multiplied this step's gradients by. It is 1 without a `LossScaler`.
  double loss_scale;
  /// The norm of the mean gradient, unscaled and before clipping.
  double grad_norm;
  /// What clipping multiplied the gradient by.
  double clip_factor;
  /// Steps in a row, this one included, whose norm was not finite.
  Index overflows_in_a_row;
  /// Nothing was updated: the norm was not finite, no rank had data, or the caller discarded.
  bool skipped;
  /// What `read` would throw for, as kernels that read the report in place see it.
  StepFault fault;
};

namespace detail {

/// What an update multiplies a summed gradient by. Dense and sparse ones share it.
SHARDLIB_INLINE float gradient_factor(StepReport const& report) {
  return static_cast<float>(report.clip_factor / (report.total_weight * report.loss_scale));
}

template <class Place>
class NormReducer;

template <class Place>
class LateReport;

}  // namespace detail

/// A report that the host has not waited for. It lasts until its optimizer or clipper next
/// measures.
template <class Place>
class PendingReport {
 public:
  /// In the placement's memory, for kernels that are queued on `stream()`.
  [[nodiscard]] StepReport const* data() const { return report_; }
  /// The stream on which the report is complete.
  [[nodiscard]] StreamRef<Place> stream() const { return stream_; }

  /// Waits for the stream, within the group's deadline. It is not collective.
  /// @throws NumericError once the run of overflows has reached the optimizer's limit.
  /// @throws MismatchError if ranks have made different calls, so that nothing was applied.
  /// @throws UsageError for any other fault, or if a later step has replaced the report.
  [[nodiscard]] StepReport read() const {
    if (*latest_ != number_)
      throw UsageError(
          "a later step has replaced this report. Read each one before the next step.");
    StepReport report{};
    detail::read_back(*group_, &report, report_, sizeof(report), stream_);
    require_sound(report);
    return report;
  }

 private:
  friend class detail::NormReducer<Place>;
  friend class detail::LateReport<Place>;

  /// It borrows `group`, `report` and the count of reports so far; a limit of 0 is none.
  PendingReport(Group<Place> const& group, StepReport const* report, StreamRef<Place> stream,
                Index max_overflows, Index const& latest)
      : group_{&group},
        report_{report},
        stream_{stream},
        max_overflows_{max_overflows},
        latest_{&latest},
        number_{latest} {}

  void require_sound(StepReport const& report) const {
    if (report.fault == StepFault::ranks_differ) {
      group_->lineage().excuse();
      throw MismatchError(
          "ranks have made different calls, or have different rates or clips, so this step applied "
          "nothing. "
          "Every rank must run the same units in the same order, or `idle`: set check_calls to "
          "find the first call that differs.");
    }
    if (report.fault == StepFault::weights_differ) {
      throw UsageError(
          "the sources of this step have weighed its micro-batches differently, so it applied "
          "nothing. Call "
          "begin_backward_pass on each model and on the tables, and `reduce` on every "
          "FlatParamHandle, in each "
          "micro-batch. Beside a model on a mesh, a source that takes all ranks for data ranks "
          "must count each micro-batch once: give it a weight of 0 on all but one of the ranks "
          "that share it.");
    }
    if (report.fault == StepFault::weights_ignored)
      throw UsageError(detail::ignored_weights_message, " This step has applied nothing.");
    if (report.fault == StepFault::bad_weight) {
      throw UsageError(
          "some rank gave the tables' begin_backward_pass a weight that is negative or not finite, "
          "so this step applied nothing. Use a finite number, or 0 for no data.");
    }
    if (max_overflows_ == 0 || report.overflows_in_a_row < max_overflows_) return;
    throw NumericError(
        "the gradient was not finite in ", report.overflows_in_a_row,
        " steps in a row, so nothing has been updated since update ", report.updates,
        ". Lower the learning rate, use bfloat16 or float32, or go back to a checkpoint.");
  }

  Group<Place> const* group_;
  StepReport const* report_;
  StreamRef<Place> stream_;
  Index max_overflows_;
  Index const* latest_;
  Index number_;
};

}  // namespace shardlib
