#pragma once

#include <shardlib/fsdp/flat_unit.hpp>
#include <shardlib/fsdp/mesh_roles.hpp>
#include <shardlib/fsdp/partial_sums.hpp>
#include <shardlib/fsdp/replica_check.hpp>
#include <shardlib/fsdp/replica_gradients.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// Joins the gradients of the ranks that work on a micro-batch together, on the side stream. See
/// Note [Meshes].
template <class Place>
class ModelPlaces {
 public:
  /// Collective.
  ModelPlaces(Group<Place> const& world, MeshRoles const& roles, ShardingPlan const& plan,
              std::span<FlatUnit<Place> const> units, Policies<Place> const& policies,
              SourceStatus& status)
      : group_{world.split(roles.data_place, roles.model_place).value_or(world)},
        side_{world.side_stream()},
        sums_{group_, plan, policies},
        replicas_{world, trained_slices(units)},
        check_{{world, side_}, group_, plan, status} {}

  void begin_pass(MicroBatch const& batch, bool is_first) {
    if (is_first) check_.begin_step();
    weights_ = mix(is_first ? 0 : weights_, bit_cast<std::uint32_t>(batch.weight));
  }

  /// Collective. Makes whole the gradients that the engine has written for a unit.
  void finish_unit(std::size_t unit, void* gradients, bool has_data) {
    if (has_data) check_.note(unit, gradients);
    sums_.add_up(unit, gradients);
  }

  /// Collective. It follows the step's last reduction.
  void complete(Totals const* totals) {
    check_.require_agreement(totals);
    // A step divides by one total weight, so the places must weigh alike. Shared memory compares
    // that at the group's next call, of which there might be none.
    group_.imply("the weights of shared micro-batches", static_cast<Index>(weights_ >> 1));
    if (group_.shares_memory()) group_.barrier(side_);
    TraceSpan const span =
        group_.trace(Activity::communication, "transfer", "the gradients of replicas", side_);
    replicas_.copy(side_.native());
  }

 private:
  static std::vector<FlatSlices const*> trained_slices(std::span<FlatUnit<Place> const> units) {
    std::vector<FlatSlices const*> slices;
    for (FlatUnit<Place> const& unit : units) slices.push_back(&unit.trained());
    return slices;
  }

  Group<Place> group_;
  StreamRef<Place> side_;
  PartialSums<Place> sums_;
  ReplicaGradients replicas_;
  ReplicaCheck check_;
  /// A hash of the weights of this step's micro-batches.
  std::uint64_t weights_ = 0;
};

}  // namespace shardlib::detail
