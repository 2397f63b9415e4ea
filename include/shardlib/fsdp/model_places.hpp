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
              std::span<FlatUnit<Place> const> units, Policies<Place> const& policies)
      : group_{world.split(roles.data_place, roles.model_place).value_or(world)},
        side_{world.side_stream()},
        sums_{group_, plan, policies},
        replicas_{world, trained_slices(units)},
        check_{{world, side_}, group_, plan} {}

  /// Collective. A step divides by one total weight, so the places must weigh alike.
  void begin_pass(MicroBatch const& batch) const {
    // The check can say more than a mismatch of calls does.
    if (check_.is_done())
      group_.imply("the weight of a micro-batch", bit_cast<std::uint32_t>(batch.weight));
  }

  /// Collective. Makes whole the gradients that the engine has written for a unit.
  void finish_unit(std::size_t unit, void* gradients, bool has_data) {
    if (has_data && !check_.is_done()) check_.note(unit, gradients);
    sums_.add_up(unit, gradients);
  }

  /// Collective. It follows the step's last reduction.
  void complete(Totals const* totals) {
    if (!check_.is_done()) check_.require_agreement(totals);
    TraceSpan const span =
        group_.trace(Activity::communication, "transfer", "the gradients of replicas", side_);
    replicas_.copy(side_.native());
  }

  void clear() { check_.clear(); }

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
};

}  // namespace shardlib::detail
