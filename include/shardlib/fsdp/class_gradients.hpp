#pragma once

#include <shardlib/fsdp/class_slices.hpp>
#include <shardlib/fsdp/gradient_path.hpp>
#include <shardlib/tensor/ledger.hpp>

#include <algorithm>
#include <vector>

namespace shardlib::detail {

/// Adds whole units' gradients of one class of tensors to their slices, on the side stream, with
/// the weights of the ledger's last round. See Note [Rounds] and Note [Classes].
template <class Place>
class ClassGradients {
 public:
  /// Collective. All that it is given must outlive it.
  ClassGradients(MeshGroups<Place> const& groups, ClassSlices<Place> const& slices,
                 Ledger<Place> const& ledger, Policies<Place> const& policies,
                 SourceStatus const& status)
      : groups_{groups},
        slices_{slices},
        ledger_{ledger},
        status_{status},
        side_{groups.world.side_stream()},
        path_{slices.groups, slices.kind.plan, policies, slices.kind.options},
        units_(slices.units.size()) {
    groups.world.host().together("the gradients of tied tensors", [&] {
      for (std::size_t unit = 0; unit < units_.size(); ++unit) {
        for (int const stage : slices.kind.stages_apart(unit)) {
          units_[unit].apart.push_back(
              {stage, local_buffer<float>(groups.world, layout(unit).slice_size())});
        }
      }
    });
    if (!mixes_batches()) return;
    std::vector<float> const ones(slices.kind.holders.size(), 1);
    ones_ = local_buffer<float>(groups.world, std::ssize(ones));
    Place::copy(ones_.data(), ones.data(), ones_.bytes(), groups.world.stream());
  }

  [[nodiscard]] FlatLayout const& layout(std::size_t unit) const { return flat(unit).layout(); }
  [[nodiscard]] UnitLayout const& unit_layout(std::size_t unit) const {
    return slices_.kind.plan.units[unit];
  }
  [[nodiscard]] int sources() const { return slices_.kind.sources; }
  /// Whether these are experts, which have gradients even on a rank with no data.
  [[nodiscard]] bool is_of_experts() const { return slices_.kind.is_of_experts; }
  /// The bytes that `no_sync` has added.
  [[nodiscard]] std::size_t sum_bytes() const { return sums_.bytes() + path_.widened_bytes(); }

  /// Collective. Reduces what a pass of that stage has given a unit.
  void reduce(std::size_t unit, FloatArray whole, int stage) {
    UnitState& state = units_[unit];
    auto const apart = std::ranges::find(state.apart, stage, &Apart::stage);
    if (apart == state.apart.end())
      return reduce_into(unit, whole, slice_of(unit), state.has_gradient);
    if (std::exchange(apart->was_added, false)) take_back(unit, *apart);
    reduce_into(unit, whole, apart->slice.data(), apart->has_gradient);
  }

  /// The unit's next reduction goes to a slice of the caller's.
  void redirect(std::size_t unit, void* slice, bool adds) {
    units_[unit].outside_slice = slice;
    units_[unit].has_gradient = adds;
  }

  /// Collective the first time, when it allocates the whole fp32 sums of `no_sync`.
  void prepare_sums() {
    if (has_sums_) return;
    Index count = 0;
    for (std::size_t unit = 0; unit < units_.size(); ++unit) count += layout(unit).size();
    Group<Place> const& group = slices_.groups.reducing();
    group.require_memory("no_sync", bytes_of(count, DType::float32));
    sums_ = group.template allocate_symmetric<float>(count);
    float* next = sums_.data();
    for (std::size_t unit = 0; unit < units_.size(); ++unit)
      units_[unit].sum = std::exchange(next, next + layout(unit).size());
    has_sums_ = true;
  }

  /// In a round that syncs, the sum becomes this rank's mean, and travels as any gradient does.
  void add_to_sum(std::size_t unit, FloatArray gradient, float factor) {
    UnitState& state = units_[unit];
    bool const syncs = !ledger_.holds_back();
    bool const divides = syncs && !mixes_batches() && ledger_.own_factor() != 0;
    Loops<Place>::for_each_pack(side_, layout(unit).size(),
                                AddWeighted{state.sum, state.has_sum, gradient, factor,
                                            divides ? ledger_.own_factor() : 1});
    state.has_sum = !syncs;
    if (syncs) reduce_into(unit, {state.sum}, slice_of(unit), state.has_gradient);
  }

  /// Reduces the `no_sync` sums of units that the last pass skipped, so that they are not lost.
  void reduce_sums_left() {
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (units_[unit].has_sum) add_to_sum(unit, {}, 0);
    }
  }

  /// Leaves in each gradient slice all that its unit has had, be that nothing.
  void complete() {
    for (std::size_t unit = 0; !status_.has_outside_gradients && unit < units_.size(); ++unit) {
      if (!std::exchange(units_[unit].has_gradient, true)) flat(unit).zero_gradient(side_);
      for (Apart& apart : units_[unit].apart) {
        if (!std::exchange(apart.has_gradient, false)) continue;
        apart.was_added = true;
        Loops<Place>::for_each_pack(
            side_, apart.slice.size(),
            AddWeighted{static_cast<float*>(slice_of(unit)), true, {apart.slice.data()}, 1, 1});
      }
    }
  }

  /// A unit's next reduction overwrites its slice.
  void clear() {
    for (UnitState& unit : units_) {
      unit.has_gradient = unit.has_sum = false;
      for (Apart& apart : unit.apart) apart.has_gradient = apart.was_added = false;
    }
  }

 private:
  /// See `TensorClass::stages_apart`.
  struct Apart {
    int stage;
    Buffer<float, Place> slice;
    bool has_gradient = false;
    /// An access in this step has moved its sum to the gradient slice.
    bool was_added = false;
  };

  struct UnitState {
    /// Its whole fp32 sum, once `no_sync` has been used.
    float* sum = nullptr;
    /// Where its reduction goes, once the gradient shards have been freed.
    void* outside_slice = nullptr;
    /// Its gradient slice holds something of this step.
    bool has_gradient = false;
    /// Its whole sum holds something that has not been reduced.
    bool has_sum = false;
    std::vector<Apart> apart;
  };

  [[nodiscard]] FlatParam<Place> const& flat(std::size_t unit) const {
    return slices_.units[unit].trained();
  }

  [[nodiscard]] void* slice_of(std::size_t unit) const {
    return status_.has_outside_gradients ? units_[unit].outside_slice : flat(unit).gradient_slice();
  }

  /// Whether a gradient is a sum over several micro-batches, which no weight suits.
  [[nodiscard]] bool mixes_batches() const { return is_of_experts() && sources() == 1; }

  [[nodiscard]] PathWeights weights_of(int source) const {
    if (mixes_batches()) return {ones_.data(), ones_.data(), ledger_.exchanges()};
    // Several sources mean that the data ranks are all shards or all replicas, source by source.
    int const first = source * slices_.groups.holders.size();
    bool const are_shards = slices_.kind.options.strategy != Strategy::no_shard;
    float const* const own =
        (are_shards ? ledger_.shard_weights() : ledger_.replica_weights()) + first;
    if (sources() > 1) return {own, own, ledger_.exchanges()};
    return {ledger_.shard_weights(), ledger_.replica_weights(), ledger_.exchanges()};
  }

  /// The step goes on after an access. The tensors that only this stage uses here must go on with
  /// their sums so far, as they would on a rank with no other stage.
  void take_back(std::size_t unit, Apart& apart) const {
    zero_blocks<Place>({apart.slice.data()}, apart.slice.size(), side_);
    apart.has_gradient = true;
    OwnStages const& stages = slices_.kind.plan.stages;
    for (FlatLayout::Entry const& entry : layout(unit).entries()) {
      bool is_elsewhere = false;
      for (int stage = stages.place; stage < stages.count; stage += stages.places)
        is_elsewhere |= stage != apart.stage && entry.is_at(stage);
      if (is_elsewhere) continue;
      Range const run = layout(unit).blocks_in_slice(entry, flat(unit).slice_number());
      FloatArray const sum{static_cast<float*>(slice_of(unit)) + run.begin};
      Loops<Place>::for_each_pack(side_, run.size(),
                                  Convert{sum, {apart.slice.data() + run.begin}});
      zero_blocks<Place>(sum, run.size(), side_);
    }
  }

  void reduce_into(std::size_t unit, FloatArray whole, void* slice, bool& has_gradient) {
    if (sources() > 1 && path_.can_fold(whole.dtype)) {
      groups_.imply_model(groups_.stage);
      return path_.fold(whole, sources(), layout(unit).size(), slice, weights_of(0).of_shards,
                        std::exchange(has_gradient, true));
    }
    for (int source = 0; source < sources() && layout(unit).size() > 0; ++source) {
      groups_.imply_model(groups_.stage);
      path_.reduce(unit,
                   {advance(whole.data, source * layout(unit).size(), whole.dtype), whole.dtype},
                   flat(unit), slice, weights_of(source), has_gradient || source > 0);
    }
    has_gradient = true;
  }

  MeshGroups<Place> const& groups_;
  ClassSlices<Place> const& slices_;
  Ledger<Place> const& ledger_;
  SourceStatus const& status_;
  StreamRef<Place> side_;
  GradientPath<Place> path_;
  std::vector<UnitState> units_;
  Buffer<float, Place> ones_;
  Buffer<float, Place> sums_;
  bool has_sums_ = false;
};

}  // namespace shardlib::detail
