#pragma once

#include <shardlib/fsdp/class_slices.hpp>
#include <shardlib/fsdp/partial_sums.hpp>
#include <shardlib/fsdp/pipeline_places.hpp>
#include <shardlib/fsdp/replica_check.hpp>
#include <shardlib/fsdp/replica_gradients.hpp>

#include <optional>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Joins the gradients of the ranks that work on a micro-batch together, on the side stream. See
/// Note [Meshes].
template <class Place>
class ModelPlaces {
 public:
  /// Collective.
  ModelPlaces(MeshGroups<Place> const& groups, MeshRoles const& roles,
              std::span<ClassSlices<Place> const> classes, Policies<Place> const& policies,
              SourceStatus& status)
      : group_{groups.stage.split(roles.data_place, roles.model_place).value_or(groups.stage)},
        side_{groups.world.side_stream()},
        replicas_{groups.world, trained_slices(classes)} {
    for (ClassSlices<Place> const& each : classes) {
      classes_.push_back({{group_, each.kind.plan, policies},
                          {{groups.world, side_}, group_, roles.model, each.kind.plan, status},
                          each.kind.sources});
    }
    OwnStages const& stages = classes.front().kind.plan.stages;
    if (stages.count > 1 && groups.pipeline)
      pipeline_.emplace(groups.world, *groups.pipeline, stages, trained_slices(classes));
  }

  void begin_pass(int stage, MicroBatch const& batch, bool is_first) {
    for (Class& each : classes_) {
      if (is_first) each.check.begin_step();
    }
    weights_ = mix(is_first ? 0 : weights_, bit_cast<std::uint32_t>(batch.weight));
    if (pipeline_) pipeline_->begin_pass(stage, batch, is_first);
  }

  /// Collective. Makes whole the gradients that the engine has written for a class of a unit.
  void finish_unit(std::size_t of_class, std::size_t unit, void* gradients, bool has_data) {
    Class& each = classes_[of_class];
    if (pipeline_) pipeline_->reopen();
    if (has_data) each.check.note(unit, gradients, each.sources);
    each.sums.add_up(unit, gradients);
  }

  /// Collective. It comes before every access to the shards.
  void begin_access(bool has_gradients) {
    if (pipeline_) pipeline_->compare_stages(has_gradients);
  }

  /// Collective. It follows the step's last reduction.
  void complete(Totals* totals) {
    for (Class& each : classes_) {
      if (group_.size() > 1) each.check.require_agreement(totals);
    }
    if (pipeline_) pipeline_->complete(totals);
    // A step divides by one total weight, so the places must weigh alike. Shared memory compares
    // that at the group's next call, of which there might be none.
    group_.imply("the weights of shared micro-batches", static_cast<Index>(weights_ >> 1));
    if (group_.shares_memory()) group_.barrier(side_);
    TraceSpan const span =
        group_.trace(Activity::communication, "transfer", "the gradients of replicas", side_);
    replicas_.copy(side_.native());
  }

 private:
  struct Class {
    PartialSums<Place> sums;
    ReplicaCheck check;
    int sources;
  };

  static std::vector<FlatSlices const*> trained_slices(
      std::span<ClassSlices<Place> const> classes) {
    std::vector<FlatSlices const*> slices;
    for (ClassSlices<Place> const& each : classes) {
      for (FlatUnit<Place> const& unit : each.units) slices.push_back(&unit.trained());
    }
    return slices;
  }

  /// The ranks of this one's data place and stage.
  Group<Place> group_;
  StreamRef<Place> side_;
  ReplicaGradients replicas_;
  std::vector<Class> classes_;
  std::optional<PipelinePlaces<Place>> pipeline_;
  /// A hash of the weights of this step's micro-batches.
  std::uint64_t weights_ = 0;
};

}  // namespace shardlib::detail
