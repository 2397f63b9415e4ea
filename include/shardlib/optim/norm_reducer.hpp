#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/optim/gradients.hpp>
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

/// Combines the norms of some sources, and those of other pipeline stages, into one norm and one
/// decision to skip. Every clipper and optimizer is one. Where several step together, the first one
/// decides for all.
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

  /// What its steps use, or null: the scaler, and the pipeline axis of the mesh. They may have been
  /// given to another optimizer of the same source.
  /// @{
  [[nodiscard]] LossScaler<Place>* scaler() const { return own_terms().scaler; }
  [[nodiscard]] Group<Place> const* stages() const { return own_terms().stages; }
  /// @}

  /// Reading a report throws after this many overflows in a row. The default is 50, and 0 is never.
  void limit_overflows(Index steps);

  /// The last step's report, or zeros. It orders `stream` after that step, and is not collective.
  [[nodiscard]] PendingReport<Place> last_report(StreamRef<Place> stream = {}) const;

 protected:
  /// What a step takes from whichever of its reducers was given it.
  struct Terms {
    LossScaler<Place>* scaler = nullptr;
    Group<Place> const* stages = nullptr;
  };

  /// It is ready once the group's stream has been waited for.
  explicit NormReducer(Group<Place> const& group);
  ~NormReducer();

  /// Makes this known to the others that work on a source.
  /// @throws UsageError unless the source is on this reducer's ranks.
  void join(ParameterRef<Place> const& source);
  /// Makes no step wait for this, as an optimizer that updates in backward needs.
  void keep_out_of_steps();
  /// Collective. Throws if ranks claim an element of the caller's own memory twice.
  void require_counted_once(ParameterRef<Place> const& source) const;

  /// Adds this reducer's terms, and those of the optimizers of its sources.
  /// @throws UsageError for a second scaler.
  void add_terms(Terms& terms) const;
  /// @throws UsageError if the gradients may be scaled although the terms have no scaler.
  void require_unscaled(Terms const& terms) const;

  /// One source's share in a norm.
  struct Part {
    /// The reducer whose exchange carries it.
    NormReducer* reducer;
    ParameterRef<Place> const* source;
    /// A hash of what ranks must agree on.
    std::uint64_t settings;
  };

  /// Collective. Finds one norm over `count` parts, and writes the report of each part's reducer.
  /// `measure(i)` gives this rank's sum of part i.
  void reduce(std::size_t count, Callback<Part(std::size_t)> part_at,
              Callback<ExactSum*(std::size_t)> measure, Terms const& terms, Norm norm,
              std::string_view label, StreamRef<Place> stream);

  /// Collective. Lets a clipper work on the gradients that were last reduced.
  void run(ClipperRef<Place> const& clipper, Callback<std::vector<Parameter>()> list,
           StreamRef<Place> stream) {
    auto gradients =
        Access::make<Gradients<Place>>(this->group(), stream, clipper.norm, report_, list);
    clipper.run(clipper.address, gradients);
  }

  /// Counts overflows in a row. It runs once for each measured step, when the report is final.
  void count_overflow(StreamRef<Place> stream);
  /// Tells the sources whether the step is skipped.
  void announce(StreamRef<Place> stream) const;

  [[nodiscard]] StepReport* report() const { return report_; }
  [[nodiscard]] PendingReport<Place> pending(StreamRef<Place> stream) const {
    return {this->group(), report_, stream, max_overflows_, reports_};
  }

  /// Gives `report` a say in the scale, which adapts once no other reducer's gradients wait.
  /// Returns whether it has adapted.
  bool adapt_scale(LossScaler<Place>& scaler, StepReport const* report, StreamRef<Place> stream);

 private:
  friend struct Stepper<Place>;
  friend class LateReport<Place>;

  /// Notes that this has had its say in the present scale, and returns whether it had already.
  bool vote(LossScaler<Place> const& scaler) {
    passes_at_vote_ = passes();
    return std::exchange(voted_at_, scaler.adaptations_) == scaler.adaptations_;
  }

  [[nodiscard]] Terms own_terms() const {
    Terms terms;
    add_terms(terms);
    return terms;
  }

  void leave_scaler();
  [[nodiscard]] Index passes() const;
  void use_stages(Mesh<Place> const& mesh, Group<Place> const* stages);
  void leave_sources();
  /// Calls `visit` for this, and for the optimizers of its sources.
  void for_each_peer(Callback<void(NormReducer&)> visit) const;
  /// Whether it may have gradients of the present scale, which it has not measured. Where a source
  /// cannot tell, they count only `if_unknown`.
  [[nodiscard]] bool holds_back(LossScaler<Place> const& scaler, bool if_unknown) const;

  NormExchange<Place>& exchange_;
  Tally* tally_;
  StepReport* report_;
  Index reports_ = 0;
  /// What this rank's next exchange carries.
  Votes votes_{};
  std::vector<std::shared_ptr<SourceStatus>> sources_;
  bool takes_steps_ = true;
  LossScaler<Place>* scaler_ = nullptr;
  /// The scaler's count of adaptations when this last had a say in one.
  std::optional<Index> voted_at_;
  Index passes_at_vote_ = 0;
  std::optional<Group<Place>> stages_;
  Index max_overflows_ = 50;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/norm_reducer.ipp>
#endif
