#pragma once

#include <shardlib/fsdp/access_check.hpp>
#include <shardlib/fsdp/initialiser.hpp>
#include <shardlib/fsdp/prefetcher.hpp>
#include <shardlib/fsdp/reducer.hpp>
#include <shardlib/fsdp/set_up.hpp>

#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Some of a model's buffers, whole on every rank. Rank 0's are the ones that are saved.
template <class Place>
class ModelBuffers : public FlatSlices {
 public:
  /// Collective. `flat` has one slice, and must outlive this.
  ModelBuffers(Group<Place> const& world, FlatLayout const& flat, DType dtype) : FlatSlices{flat} {
    if (!flat.entries().empty())
      storage_ = FlatStorage<Place>::equal(world, flat.size(), dtype, Place::memory, flat.name());
    list_shards(0, {nullptr, {}, {}, storage_.data(), dtype, Place::memory, world.rank() == 0});
  }

  /// A buffer's shard, or null if the tensor is not among these.
  [[nodiscard]] Shard const* find(TensorId id) const {
    FlatLayout::Entry const* const entry = layout().find(id);
    return entry == nullptr ? nullptr : shards().data() + (entry - layout().entries().data());
  }

  [[nodiscard]] FloatArray values() const { return {storage_.data(), flat_shard().dtype}; }

 private:
  FlatStorage<Place> storage_;
};

/// The members of a `ShardedModelBase`, which users' files need not see.
template <class Place>
struct ShardingParts {
  /// Collective. It fills the masters, but not yet their compute copies.
  ShardingParts(Group<Place> const& world, ModelInfo const& model, SetUp agreed,
                Policies<Place> const& policies, InitRunner run_init)
      : set_up{std::move(agreed)},
        groups{world, set_up.roles, set_up.mesh, options()},
        units{make_units()},
        buffers{world, plan().buffers, options().buffer_dtype},
        averaged_buffers{world, plan().averaged_buffers, options().buffer_dtype},
        averager{world, averaged_buffers.values(), plan().averaged_buffers.size()},
        gatherer{groups, plan(), units, options(),
                 set_up.gathers_in_place(groups.shard.shares_memory())},
        reducer{groups, set_up.roles, set_up.mesh, plan(), units, policies, options(), *status},
        prefetcher{plan(), options()},
        last_use{world.stream()} {
    // The reader may refer to the caller's objects, so it is not kept.
    RangeReader const reader = std::exchange(set_up.options.initial_values, nullptr);
    initialise_slices<Place>(
        world, list_shards(),
        {model, run_init, options().seed, reader, reader && options().sync_module_states});
    bool const asks_each_rank = reader && !options().sync_module_states;
    std::vector<Shard> drawn = shards;
    std::erase_if(drawn, [&](Shard const& shard) {
      return shard.may_differ || !(asks_each_rank || shard.keeps_dtype);
    });
    bool const has_replicas = groups.replicate.size() > 1 || set_up.roles.model.size() > 1;
    if (has_replicas && !drawn.empty()) copy_primaries(world, drawn);
    if (AccessCheck<Place>::is_wanted(options()))
      access_check = std::make_unique<AccessCheck<Place>>(world, plan(), policies.param);
    status->reports_passes = status->keeps_replicas_equal = true;
    status->number = groups.model_number;
    status->gives_sums = options().gives_sums;
    status->ranks_per_batch = set_up.roles.model.size();
    status->hear_verdict = [this](bool const* is_skipped, NativeStream stream) {
      if (!reducer.has_begun() && averager.lacks_start()) return;
      averager.undo(is_skipped, stream_from<Place>(stream));
      if (!reducer.has_begun()) averager.settle(stream_from<Place>(stream));
    };
    rank_status().summing_models += options().gives_sums ? 1 : 0;
  }

  ~ShardingParts() {
    rank_status().summing_models -= options().gives_sums ? 1 : 0;
    last_use.try_record(side_stream());
  }

  [[nodiscard]] ShardingPlan const& plan() const { return set_up.plan; }
  [[nodiscard]] ShardingOptions const& options() const { return set_up.options; }

  [[nodiscard]] RankStatus& rank_status() const { return RankStatus::of(groups.world.lineage()); }

  /// A hash of a few elements of each master, which any optimizer changes. On a GPU it is 0.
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
    // Looking for stale copies makes the host wait. A caller that only reads leaves the access open
    // at every step, so a GPU's host looks only once.
    bool const looks =
        Place::memory == Memory::host || !std::exchange(has_looked_for_stale_copies, true);

    enum class Finding : std::uint8_t { untouched, written, stale };
    Finding own = sample_masters() != masters_at_access ? Finding::written : Finding::untouched;
    for (FlatUnit<Place> const& unit : units) {
      std::uint64_t const before = looks ? unit.trained().fingerprint(stream) : 0;
      unit.trained().refresh(stream);
      if (looks && unit.trained().fingerprint(stream) != before) own = Finding::stale;
    }
    gatherer.end_write(stream);
    status->access = SourceStatus::Access::none;
    if (!looks) return;
    Finding const found =
        std::ranges::max(groups.shard.host().all_gather("whether the weights were written", own));
    if (found != Finding::untouched && reducer.has_begun())
      status->spender = SourceStatus::Spender::outside_writer;
    if (found != Finding::stale) return;
    throw UsageError(
        "the masters have been written since the engine's copy of them was made. Call `end_write` "
        "after each such write.");
  }

  /// Collective. Starts the gather that the prefetcher has asked for, if any.
  void prefetch(std::optional<std::size_t> unit) {
    if (unit) gatherer.prefetch(*unit);
  }

  [[nodiscard]] StreamRef<Place> side_stream() const { return groups.world.side_stream(); }

  std::shared_ptr<SourceStatus> status = guarded_status();
  SetUp set_up;
  ShardGroups<Place> groups;
  std::vector<FlatUnit<Place>> units;
  ModelBuffers<Place> buffers;
  ModelBuffers<Place> averaged_buffers;
  BufferAverager<Place> averager;
  Gatherer<Place> gatherer;
  Reducer<Place> reducer;
  Prefetcher prefetcher;
  std::vector<Parameter> parameters;
  std::vector<Shard> shards;
  std::vector<Shard> flat_shards;
  /// Null unless `check_access` or AddressSanitizer asks for it.
  std::unique_ptr<AccessCheck<Place>> access_check;
  bool has_looked_for_stale_copies = false;
  /// What `sample_masters` gave when the open access began.
  std::uint64_t masters_at_access = 0;
  typename Place::Event side_done;
  LastUse<Place> last_use;

 private:
  [[nodiscard]] std::vector<FlatUnit<Place>> make_units() const {
    std::vector<FlatUnit<Place>> made;
    made.reserve(plan().units.size());
    for (UnitLayout const& layout : plan().units) {
      // Replicas take turns at being primary, which spreads the work of measuring and saving.
      bool const primary = std::ssize(made) % groups.replicate.size() == groups.replicate.rank();
      made.emplace_back(groups.shard, layout, set_up.format(primary));
    }
    return made;
  }

  /// Fills the lists of shards and parameters, and returns the flat buffers that they are in.
  std::vector<FlatSlices const*> list_shards() {
    std::vector<FlatSlices const*> all;
    for (FlatUnit<Place> const& unit : units) unit.list(all);
    for (FlatSlices const* const slices : all) flat_shards.push_back(slices->flat_shard());
    all.insert(all.end(), {&buffers, &averaged_buffers});
    std::size_t trained = 0;
    for (FlatSlices const* const slices : all) {
      for (Shard shard : slices->shards()) {
        // The engine writes each rank's buffers.
        shard.may_differ = slices == &buffers || slices == &averaged_buffers;
        shards.push_back(shard);
        if (shard.may_differ) flat_shards.push_back(shard);
      }
      for (Parameter parameter : slices->parameters()) {
        if (!parameters.empty() && parameters.back().master.tensor != parameter.master.tensor)
          ++trained;
        parameter.is_used = reducer.usage().flag(trained);
        parameters.push_back(parameter);
      }
    }
    return all;
  }
};

}  // namespace shardlib::detail
