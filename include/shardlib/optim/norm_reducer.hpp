#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/optim/loss_scaler.hpp>
#include <shardlib/optim/verdict.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <optional>

namespace shardlib::detail {

template <class Place>
struct Stepper;

template <class Place>
void require_same_ranks(Group<Place> const& one, Group<Place> const& other) {
  if (one.lineage().has_ranks_of(other.lineage())) return;
  throw UsageError("one norm would span sources on different ranks, ", one.size(), " and ",
                   other.size(),
                   " of them, so ranks would not clip and skip alike. Put all on one group, with "
                   "each rank's tensors in a ParameterList, or step them apart.");
}

/// For one of `all` that share a norm, whose sources `source_of` gives.
template <class Place, class All, class SourceOf>
Reading reading_of(SharedNorm const* norm, ParameterRef<Place> const& source, All const& all,
                   SourceOf source_of) {
  Reading reading{norm, source.totals(), nullptr, source.status()->gives_sums,
                  source.status()->follows_a_model};
  for (auto const& each : all) {
    ParameterRef<Place> const& other = source_of(each);
    if (reading.beside == nullptr && other.status() != source.status() &&
        other.status()->reports_passes)
      reading.beside = other.totals();
  }
  return reading;
}

/// Combines readings, and those of other pipeline stages, into one norm and one decision. Clippers
/// and optimizers are judges; where several step together, the first one judges for all.
template <class Place>
class NormReducer : public OwnState<Place>, protected Consumer {
 public:
  /// Gradients come multiplied by this scaler's scale, which each step adapts. That holds for every
  /// optimizer of the same source or the same step.
  void use(LossScaler<Place>& scaler);

  /// Later steps take the gradients as unscaled, even if another model's are scaled meanwhile.
  void drop_scaler();

  /// The norm and the decision to skip span the stages that lie along the `pipeline` axis.
  /// @throws UsageError if there is no such axis, or if the source's group leaves out another.
  void use(Mesh<Place> const& mesh, std::string_view pipeline);
  /// The same, for the axis "pipeline" if the mesh has one.
  void use(Mesh<Place> const& mesh) {
    use_stages(mesh, mesh.has("pipeline") ? &mesh.along("pipeline") : nullptr);
  }

  /// The pipeline axis of the mesh that `use` was given, if it had one.
  [[nodiscard]] std::optional<Group<Place>> const& stages() const { return stages_; }

  /// Reading a report throws after this many overflows in a row. The default is 50, and 0 is never.
  void limit_overflows(Index steps);

  /// The last step's, or zeros. It orders `stream` after that step, and is not collective.
  [[nodiscard]] PendingReport<Place> last_report(StreamRef<Place> stream = {}) const;

 protected:
  /// What a step takes from whichever of its judges was given it.
  struct Terms {
    LossScaler<Place>* scaler = nullptr;
    Group<Place> const* stages = nullptr;
  };

  /// It is ready once the group's stream has been waited for.
  explicit NormReducer(Group<Place> const& group);
  ~NormReducer();

  /// Makes this known to the others that work on a source.
  /// @throws UsageError unless the source is on this judge's ranks.
  void join(ParameterRef<Place> const& source);
  /// For an optimizer that updates in backward.
  void keep_out_of_steps();
  /// Collective. Throws if ranks claim an element of the caller's own memory twice.
  void require_counted_once(ParameterRef<Place> const& source) const;

  /// Adds its own, and those of the optimizers of its sources.
  /// @throws UsageError for a second scaler.
  void add_terms(Terms& terms) const;
  /// @throws UsageError if the gradients may be scaled although the terms have no scaler.
  void require_unscaled(Terms const& terms) const;

  /// Before the first reading.
  void begin_judging(Terms const& terms);

  /// Collective.
  SharedNorm const* share(ExactSum* blocks, Norm norm, std::string_view label,
                          std::uint64_t settings, bool is_scaled, StreamRef<Place> stream) const {
    return exchange_.share(blocks, norm, label, mix(settings, is_scaled ? 1 : 0), stream);
  }
  void add(Reading reading, Norm norm, bool is_first, StreamRef<Place> stream);
  /// Collective over the stages.
  void hear_other_stages(Norm norm, StreamRef<Place> stream);
  void conclude(Norm norm, Totals const* totals, StepReport* report, StreamRef<Place> stream);
  /// Once for each step that was measured, when its report is final.
  void count_overflow(StreamRef<Place> stream);
  /// Tells the sources whether the step is skipped.
  void announce(StreamRef<Place> stream) const;

  [[nodiscard]] StepReport* report() const { return report_; }
  [[nodiscard]] PendingReport<Place> pending(StreamRef<Place> stream) const {
    return {this->group(), report_, stream, max_overflows_, reports_};
  }

  /// Its last `report` has a say in the scale, which adapts once no other judge's gradients wait.
  /// Returns whether it has adapted.
  bool adapt_scale(LossScaler<Place>& scaler, StepReport const* report, StreamRef<Place> stream);

 private:
  friend struct Stepper<Place>;

  /// Returns whether it had done so already.
  bool vote(LossScaler<Place> const& scaler) {
    passes_at_vote_ = passes();
    return std::exchange(voted_at_, scaler.adaptations_) == scaler.adaptations_;
  }

  void leave_scaler();
  [[nodiscard]] Index passes() const;
  void use_stages(Mesh<Place> const& mesh, Group<Place> const* stages);
  void leave_sources();
  /// Calls `visit` for this, and for the optimizers of its sources.
  void for_each_peer(Callback<void(NormReducer&)> visit) const;
  /// Whether it may have gradients of the present scale, which it has not judged. Where a source
  /// cannot tell, they count only `if_unknown`.
  [[nodiscard]] bool holds_back(LossScaler<Place> const& scaler, bool if_unknown) const;

  [[nodiscard]] float const* scale(StreamRef<Place> stream) const {
    return terms_.scaler == nullptr ? nullptr : terms_.scaler->current(stream);
  }

  NormExchange<Place>& exchange_;
  Tally* tally_;
  StepReport* report_;
  Index reports_ = 0;
  std::vector<std::shared_ptr<SourceStatus>> sources_;
  bool takes_steps_ = true;
  LossScaler<Place>* scaler_ = nullptr;
  /// The scaler's count of adaptations when this last had a say in one.
  std::optional<Index> voted_at_;
  Index passes_at_vote_ = 0;
  std::optional<Group<Place>> stages_;
  /// Of the step that is being measured.
  Terms terms_;
  Index max_overflows_ = 50;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/norm_reducer.ipp>
#endif
