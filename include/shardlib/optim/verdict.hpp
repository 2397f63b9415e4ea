#pragma once

#include <shardlib/optim/norm_exchange.hpp>
#include <shardlib/optim/report.hpp>
#include <shardlib/tensor/shard.hpp>

// The kernels that turn norms into a report.

namespace shardlib::detail {

/// What was measured of one source, in the placement's memory.
struct Reading {
  SharedNorm const* norm;
  Totals const* totals;
  /// The totals of another source of the step. Any weights that this one assumed must fit them.
  Totals const* beside = nullptr;
  /// A source that gives sums needs the other's very weights, and not just proportional ones.
  bool gives_sums = false;
  /// Tables that follow a model must fit its weights even if the model assumed those too.
  bool follows_a_model = false;
  /// For a unit of a model, the totals of the step's first unit, which must be the same.
  Totals const* first_unit = nullptr;
  /// The totals of a source of the step whose micro-batches are each shared by more ranks.
  Totals const* on_mesh = nullptr;
  /// As in `SourceStatus`.
  bool const* has_bad_weight = nullptr;
  bool const* has_ignored_weights = nullptr;

  /// Whether it has counted a micro-batch again for each of the ranks that share it.
  [[nodiscard]] SHARDLIB_HOST_DEVICE bool counts_otherwise() const {
    if (on_mesh == nullptr || on_mesh->batches == 0 || totals->batches == 0) return false;
    // Ranks may each give a share of a weight, and those are rounded to floats.
    return ::fabs(totals->weight - on_mesh->weight) > 1e-6 * on_mesh->weight;
  }

  [[nodiscard]] SHARDLIB_HOST_DEVICE bool is_misweighed() const {
    if (first_unit != nullptr && first_unit->weight != totals->weight) return true;
    if (counts_otherwise()) return true;
    if (beside == nullptr || beside->batches == 0 || totals->weight == 0) return false;
    if (totals->assumed == 0 || (beside->assumed != 0 && !follows_a_model)) return false;
    double const square = beside->weight * beside->weight;
    bool const is_even = beside->squares * beside->batches - square <= 1e-12 * square;
    return gives_sums ? beside->weight != totals->weight
                      : beside->batches != totals->batches || !is_even;
  }
};

/// Readings so far. Every field combines as the norm does, by sum or by max, and none is NaN.
struct Tally {
  /// The norm's p-th power, or for the max norm itself.
  double power;
  double nans;
  double infinities;
  double lacks_data;
  double ranks_differ;
  double weights_differ;
  double weights_ignored;
  double bad_weight;
  double votes_to_pause;
  double votes_to_run_on;

  [[nodiscard]] SHARDLIB_HOST_DEVICE StepFault fault() const {
    if (ranks_differ != 0) return StepFault::ranks_differ;
    if (bad_weight != 0) return StepFault::bad_weight;
    if (weights_differ != 0) return StepFault::weights_differ;
    return weights_ignored != 0 ? StepFault::weights_ignored : StepFault::none;
  }
  [[nodiscard]] SHARDLIB_HOST_DEVICE bool has_overflowed() const {
    return nans != 0 || infinities != 0;
  }
  [[nodiscard]] SHARDLIB_HOST_DEVICE bool skips() const {
    return has_overflowed() || lacks_data != 0 || fault() != StepFault::none;
  }
};

struct AddReading {
  Reading reading;
  Norm norm;
  /// The loss scale, or null for 1.
  float const* scale;
  bool is_first;
  Tally* tally;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (is_first) *tally = {};
    if (reading.norm->ranks_differ) tally->ranks_differ = 1;
    if (reading.is_misweighed()) tally->weights_differ = 1;
    if (reading.has_ignored_weights != nullptr && *reading.has_ignored_weights)
      tally->weights_ignored = 1;
    if (reading.has_bad_weight != nullptr && *reading.has_bad_weight) tally->bad_weight = 1;
    if (reading.norm->votes.pauses) tally->votes_to_pause = 1;
    if (reading.norm->votes.runs_on) tally->votes_to_run_on = 1;
    double const divisor = reading.totals->weight * (scale == nullptr ? 1 : *scale);
    double const raw = reading.norm->value;
    if (reading.totals->weight == 0) {
      tally->lacks_data = 1;
    } else if (!is_finite(raw)) {
      (bit_cast<std::uint64_t>(raw) << 12 != 0 ? tally->nans : tally->infinities) = 1;
    } else if (norm == Norm::max) {
      tally->power = raw / divisor > tally->power ? raw / divisor : tally->power;
    } else {
      tally->power += raw / (norm == Norm::l2 ? divisor * divisor : divisor);
    }
  }
};

struct Conclude {
  Tally const* tally;
  Norm norm;
  float const* scale;
  Totals const* totals;
  StepReport* report;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    report->total_weight = totals->weight;
    report->loss = totals->weight == 0 ? 0 : totals->loss / totals->weight;
    report->loss_scale = scale == nullptr ? 1 : *scale;
    report->grad_norm = norm == Norm::l2 ? ::sqrt(tally->power) : tally->power;
    if (tally->has_overflowed()) {
      report->grad_norm =
          bit_cast<double>(std::uint64_t{tally->nans != 0 ? 0x7ff8U : 0x7ff0U} << 48);
    }
    report->clip_factor = 1;
    report->fault = tally->fault();
    report->skipped = tally->skips();
  }
};

struct CountOverflow {
  StepReport* report;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (!is_finite(report->grad_norm)) ++report->overflows_in_a_row;
    if (!report->skipped) report->overflows_in_a_row = 0;
  }
};

}  // namespace shardlib::detail
