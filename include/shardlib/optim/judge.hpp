#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/kernels/norm.hpp>
#include <shardlib/optim/loss_scaler.hpp>
#include <shardlib/tensor/shard.hpp>

#include <optional>

namespace shardlib::detail {

/// What was measured of one source, in the placement's memory.
struct Reading {
  /// Over all ranks. For the max norm only its largest term counts.
  ExactSum const* blocks;
  Totals const* totals;
};

/// Readings so far. Every field combines as the norm does, by sum or by max, and none is NaN.
struct Tally {
  /// The norm's p-th power, or for the max norm itself.
  double power;
  double nans;
  double infinities;
  double lacks_data;
};

struct AddReading {
  Reading reading;
  Norm norm;
  /// Null for 1.
  float const* scale;
  bool is_first;
  Tally* tally;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (is_first) *tally = {0, 0, 0, 0};
    double const divisor = reading.totals->weight * (scale == nullptr ? 1 : *scale);
    double const raw = norm == Norm::max ? reading.blocks->largest_term() : reading.blocks->value();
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
    bool const overflowed = tally->nans != 0 || tally->infinities != 0;
    report->total_weight = totals->weight;
    report->loss = totals->weight == 0 ? 0 : totals->loss / totals->weight;
    report->loss_scale = scale == nullptr ? 1 : *scale;
    report->grad_norm = norm == Norm::l2 ? ::sqrt(tally->power) : tally->power;
    if (overflowed) {
      report->grad_norm =
          bit_cast<double>(std::uint64_t{tally->nans != 0 ? 0x7ff8U : 0x7ff0U} << 48);
    }
    report->clip_factor = 1;
    report->skipped = overflowed || tally->lacks_data != 0;
  }
};

struct CountOverflow {
  StepReport* report;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    if (!is_finite(report->grad_norm)) ++report->overflows_in_a_row;
    if (!report->skipped) report->overflows_in_a_row = 0;
  }
};

/// Combines readings, and those of other pipeline stages, into one norm and one decision. Clippers
/// and optimizers are judges; where several step together, the first one judges for all.
template <class Place>
class Judge : public OwnState<Place> {
 public:
  /// Gradients come multiplied by this scaler's scale, which each step adapts. It must outlive its
  /// use.
  void use(LossScaler<Place>& scaler) { scaler_ = &scaler; }
  /// Later steps take the gradients as unscaled, and the scaler may be destroyed.
  void drop_scaler() { scaler_ = nullptr; }

  /// If the mesh has an axis called "pipeline", the norm and the decision to skip span its stages.
  void use(Mesh<Place> const& mesh);

  /// The pipeline axis of the mesh that `use` was given, if it had one.
  [[nodiscard]] std::optional<Group<Place>> const& stages() const { return stages_; }

  /// Reading a report throws after this many overflows in a row. The default is 50, and 0 is never.
  void limit_overflows(Index steps);

  /// The last step's, or zeros. It orders `stream` after that step, and is not collective.
  [[nodiscard]] PendingReport<Place> last_report(StreamRef<Place> stream = {}) const;

 protected:
  /// It is ready once the group's stream has been waited for.
  explicit Judge(Group<Place> const& group);
  ~Judge() = default;

  void add(Reading reading, Norm norm, bool is_first, StreamRef<Place> stream);

  /// Collective over the stages.
  void hear_other_stages(Norm norm, StreamRef<Place> stream);
  void conclude(Norm norm, Totals const* totals, StepReport* report, StreamRef<Place> stream);

  /// Once for each step that was measured.
  void close(StreamRef<Place> stream);

  [[nodiscard]] StepReport* report() const { return report_; }

  [[nodiscard]] PendingReport<Place> pending(StreamRef<Place> stream) const {
    return {this->group(), report_, stream, max_overflows_};
  }

 private:
  [[nodiscard]] float const* scale(StreamRef<Place> stream) const {
    return scaler_ == nullptr ? nullptr : scaler_->scale(stream);
  }

  Tally* tally_;
  StepReport* report_;
  LossScaler<Place>* scaler_ = nullptr;
  std::optional<Group<Place>> stages_;
  Index max_overflows_ = 50;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/judge.ipp>
#endif
