#pragma once

#include <shardlib/fsdp/reducer.hpp>
#include <shardlib/fsdp/set_up.hpp>
#include <shardlib/fsdp/visit_order.hpp>

#include <array>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The members of a `Sharding`, which users' files need not see.
template <class Place>
struct ShardingParts {
  /// Collective. It fills the masters, but not yet their compute copies.
  ShardingParts(Group<Place> const& world, SetUp<Place> agreed, InitRunner run_init)
      : set_up{std::move(agreed)},
        grid{world, set_up.seating, options()},
        units{make_handles()},
        buffers{world, plan().buffers, options().buffer_dtype, false},
        averaged_buffers{world, plan().averaged_buffers, options().buffer_dtype, true},
        gatherer{grid, plan(), units, options(), set_up.gathers_in_place(grid.shard)},
        reducer{grid, set_up.seating, plan(), units, set_up.policies, options()},
        orders{VisitOrder{plan().order_of(Pass::forward)},
               VisitOrder{plan().order_of(Pass::backward)}},
        prefetches_on_release(units.size()),
        last_use{world.stream()} {
    list_shards();
    initialise(run_init);
  }

  ~ShardingParts() { last_use.try_record(side_stream()); }

  [[nodiscard]] ShardingPlan const& plan() const { return set_up.plan; }
  [[nodiscard]] ShardingOptions const& options() const { return set_up.options; }

  void look_ahead(Unit unit, Pass pass) {
    orders[static_cast<std::size_t>(pass)].visit(unit.index);
    BackwardPrefetch const backward = options().backward_prefetch;
    if (pass == Pass::forward ? options().forward_prefetch : backward == BackwardPrefetch::before) {
      prefetch_after(unit, pass);
    } else if (pass == Pass::backward && backward == BackwardPrefetch::after) {
      // By the time that a unit around others is released, its successor has been and gone.
      prefetches_on_release[unit.index] = plan().children[unit.index].empty();
    }
  }

  void prefetch_after(Unit unit, Pass pass) {
    auto const next = orders[static_cast<std::size_t>(pass)].after(unit.index);
    if (next) gatherer.prefetch(*next);
  }

  [[nodiscard]] std::size_t checked(Unit unit) const {
    if (unit.index < units.size()) return unit.index;
    throw UsageError("there is no unit ", unit.index, ". Use 0 to ", units.size() - 1, '.');
  }

  [[nodiscard]] StreamRef<Place> side_stream() const {
    return state_of(grid.world).resources->side_stream();
  }

  SetUp<Place> set_up;
  Grid<Place> grid;
  std::vector<UnitHandles<Place>> units;
  ModelBuffers<Place> buffers;
  ModelBuffers<Place> averaged_buffers;
  Gatherer<Place> gatherer;
  Reducer<Place> reducer;
  /// By pass.
  std::array<VisitOrder, 2> orders;
  std::vector<bool> prefetches_on_release;
  std::vector<Parameter> parameters;
  std::vector<Shard> shards;
  std::vector<Shard> flat_shards;
  ViewChoice view;
  typename Place::Event side_done;
  LastUse<Place> last_use;

 private:
  [[nodiscard]] std::vector<UnitHandles<Place>> make_handles() const {
    std::vector<UnitHandles<Place>> made;
    made.reserve(plan().layouts.size());
    for (FlatLayout const& layout : plan().layouts) {
      // Replicas take turns at being primary, which spreads the work of measuring and saving.
      bool const primary = std::ssize(made) % grid.replicate.size() == grid.replicate.rank();
      FlatLayout const& frozen = plan().frozen[made.size()];
      made.push_back(
          {FlatParamHandle<Place>{grid.shard, layout, set_up.handle_options(false, primary)}});
      if (frozen.entries().empty()) continue;
      made.back().frozen =
          FlatParamHandle<Place>{grid.shard, frozen, set_up.handle_options(true, primary)};
    }
    return made;
  }

  template <class Visit>
  void for_each_handle(Visit visit) {
    for (UnitHandles<Place>& unit : units) {
      visit(unit.trained);
      if (unit.frozen) visit(*unit.frozen);
    }
  }

  void list_shards() {
    for_each_handle([&](FlatParamHandle<Place> const& handle) {
      flat_shards.push_back(handle.flat_shard());
      shards.insert(shards.end(), handle.shards().begin(), handle.shards().end());
      for (Parameter parameter : handle.parameters()) {
        parameter.is_used = reducer.usage().flag(parameters.size());
        parameters.push_back(parameter);
      }
    });
    for (std::span<Shard const> const whole : {buffers.shards(), averaged_buffers.shards()}) {
      shards.insert(shards.end(), whole.begin(), whole.end());
      flat_shards.insert(flat_shards.end(), whole.begin(), whole.end());
    }
  }

  void initialise(InitRunner run_init) {
    RangeReader const reader = std::exchange(set_up.options.initial_values, nullptr);
    bool const follows_rank_0 = reader && options().sync_module_states;
    auto const fill = [&](TensorId id, Shard const& shard) {
      if (!reader) return run_init(id, shard, options().seed);
      (follows_rank_0 ? read_rank_0_values : read_own_values)(grid.world, reader, shard);
    };
    auto const fill_all = [&] {
      for_each_handle([&](FlatParamHandle<Place>& handle) { handle.initialise(fill); });
      buffers.initialise(fill);
      averaged_buffers.initialise(fill);
    };
    follows_rank_0 ? fill_all() : grid.world.host().together("the initial values", fill_all);
  }
};

}  // namespace shardlib::detail
