#pragma once

#include <shardlib/fsdp/access_check.hpp>
#include <shardlib/fsdp/reducer.hpp>
#include <shardlib/fsdp/set_up.hpp>
#include <shardlib/fsdp/visit_order.hpp>

#include <array>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The members of a `ShardedModelBase`, which users' files need not see.
template <class Place>
struct ShardingParts {
  /// Collective. It fills the masters, but not yet their compute copies.
  ShardingParts(Group<Place> const& world, SetUp<Place> agreed, InitRunner run_init)
      : set_up{std::move(agreed)},
        grid{world, set_up.seating, options()},
        units{make_handles()},
        buffers{world, plan().buffers, options().buffer_dtype},
        averaged_buffers{world, plan().averaged_buffers, options().buffer_dtype},
        averager{world, averaged_buffers.values(), plan().averaged_buffers.size()},
        gatherer{grid, plan(), units, options(), set_up.gathers_in_place(grid.shard)},
        reducer{grid, set_up.seating, plan(), units, set_up.policies, options(), *status},
        orders{VisitOrder{plan().order_of(Pass::forward)},
               VisitOrder{plan().order_of(Pass::backward)}},
        prefetches_on_release(units.size()),
        last_use{world.stream()} {
    list_shards();
    initialise(run_init);
    if (AccessCheck<Place>::is_wanted(options()))
      access_check = std::make_unique<AccessCheck<Place>>(world, plan(), set_up.policies.param);
    status->reports_passes = status->keeps_replicas_equal = true;
    status->number = grid.number;
    status->gives_sums = options().gives_sums;
    status->hear_verdict = [this](bool const* is_skipped, NativeStream stream) {
      if (!reducer.has_begun() && averager.lacks_start()) return;
      averager.undo(is_skipped, stream_from<Place>(stream));
      if (!reducer.has_begun()) averager.settle(stream_from<Place>(stream));
    };
    family().summing_models += options().gives_sums ? 1 : 0;
  }

  ~ShardingParts() {
    family().summing_models -= options().gives_sums ? 1 : 0;
    last_use.try_record(side_stream());
  }

  [[nodiscard]] ShardingPlan const& plan() const { return set_up.plan; }
  [[nodiscard]] ShardingOptions const& options() const { return set_up.options; }

  [[nodiscard]] Family& family() const { return grid.world.lineage().family(); }

  /// A hash of a few elements of each, which any optimizer changes. It is 0 for a GPU's.
  [[nodiscard]] std::uint64_t sample_masters() const {
    std::uint64_t hash = 0;
    for (Parameter const& parameter : parameters) {
      Shard const& master = parameter.master;
      Index const count = Place::memory == Memory::host ? master.part.size() : 0;
      // The step is odd, so that it does not stay in one column.
      for (Index i = 0; i < count; i += count / 32 | 1)
        hash = mix(hash, hash_text({static_cast<char const*>(advance(master.data, i, master.dtype)),
                                    size_of(master.dtype)}));
    }
    return hash;
  }

  /// Collective. Before a pass: ends a write that the caller has left open.
  /// @throws UsageError if it finds that the compute copies were stale.
  void require_fresh(StreamRef<Place> stream) {
    status->require_sound();
    if (status->access == SourceStatus::Access::none || gatherer.is_lending() ||
        reducer.is_lending())
      return;
    // A caller that only reads leaves it open at every step, and a GPU's host must not wait each
    // time.
    bool const looks =
        Place::memory == Memory::host || !std::exchange(has_looked_for_stale_copies, true);

    enum class Finding : std::uint8_t { untouched, written, stale };
    Finding own = sample_masters() != masters_at_access ? Finding::written : Finding::untouched;
    for (UnitHandles<Place>& unit : units) {
      std::uint64_t const before = looks ? unit.trained.fingerprint(stream) : 0;
      unit.trained.refresh(stream);
      if (looks && unit.trained.fingerprint(stream) != before) own = Finding::stale;
    }
    gatherer.end_write(stream);
    status->access = SourceStatus::Access::none;
    if (!looks) return;
    Finding const found =
        std::ranges::max(grid.shard.host().all_gather("whether the weights were written", own));
    if (found != Finding::untouched && reducer.has_begun())
      status->spender = SourceStatus::Spender::outside_writer;
    if (found != Finding::stale) return;
    throw UsageError(
        "the masters have been written since the engine's copy of them was made. Call `end_write` "
        "after each such write.");
  }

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

  [[nodiscard]] StreamRef<Place> side_stream() const { return grid.world.side_stream(); }

  std::shared_ptr<SourceStatus> status = guarded_status();
  SetUp<Place> set_up;
  Grid<Place> grid;
  std::vector<UnitHandles<Place>> units;
  ModelBuffers<Place> buffers;
  ModelBuffers<Place> averaged_buffers;
  BufferAverager<Place> averager;
  Gatherer<Place> gatherer;
  Reducer<Place> reducer;
  /// By pass.
  std::array<VisitOrder, 2> orders;
  std::vector<bool> prefetches_on_release;
  std::vector<Parameter> parameters;
  std::vector<Shard> shards;
  std::vector<Shard> flat_shards;
  ViewChoice view;
  /// Null unless it is wanted.
  std::unique_ptr<AccessCheck<Place>> access_check;
  bool has_looked_for_stale_copies = false;
  std::uint64_t masters_at_access = 0;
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
      AnyGroup const world{grid.world};
      auto const init = [&](Shard const& part) { run_init(id, part, options().seed); };
      InitialReader values{world, reader, shard, init};
      follows_rank_0 ? values.read_rank_0s() : values.read_own();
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
