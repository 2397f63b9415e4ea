#pragma once

#include <shardlib/fsdp/access_check.hpp>
#include <shardlib/fsdp/buffer_averager.hpp>
#include <shardlib/fsdp/gatherer.hpp>
#include <shardlib/fsdp/initialiser.hpp>
#include <shardlib/fsdp/prefetcher.hpp>
#include <shardlib/fsdp/reducer.hpp>
#include <shardlib/fsdp/refresher.hpp>
#include <shardlib/fsdp/set_up.hpp>

#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// Some of a model's buffers, whole on every rank of their stages. The first's are saved.
template <class Place>
class ModelBuffers : public FlatSlices {
 public:
  /// Collective. `flat` has one slice, and must outlive this.
  ModelBuffers(MeshGroups<Place> const& groups, FlatLayout const& flat, DType dtype)
      : FlatSlices{flat} {
    if (!flat.entries().empty())
      storage_ =
          FlatStorage<Place>::equal(groups.world, flat.size(), dtype, Place::memory, flat.name());
    list_shards(0,
                {nullptr, {}, {}, storage_.data(), dtype, Place::memory, groups.stage.rank() == 0});
  }

  /// A buffer's shard, or null if the tensor is not among these.
  [[nodiscard]] Shard const* find(TensorId id) const {
    FlatLayout::Entry const* const entry = layout().find(id);
    return entry == nullptr || !entry->is_held() ? nullptr : shards_of(*entry).data();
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
        groups{world, set_up.roles},
        classes{make_classes()},
        buffers{groups, plan().buffers, options().buffer_dtype},
        averaged_buffers{groups, plan().averaged_buffers, options().buffer_dtype},
        averager{groups.stage, averaged_buffers.values(), plan().averaged_buffers.size()},
        gatherer{groups, classes},
        reducer{groups, set_up.roles, set_up.classes, classes, policies, *status},
        prefetcher{plan(), options()} {
    // The reader may refer to the caller's objects, so it is not kept.
    RangeReader const reader = std::exchange(set_up.options.initial_values, nullptr);
    initialise_slices<Place>(
        world, list_shards(),
        {model, run_init, options().seed, reader, reader && options().sync_module_states});
    if (std::size_t const offloaded = set_up.memory(false).offloaded;
        set_up.numerics.is_offloaded) {
      world.host().together("the buffers for offloading", [&] {
        status->offload_stage = std::make_shared<OffloadStage<Place>>(world, offloaded);
      });
    }
    refresher = {trained, stage_of<Place>(*status)};
    bool const asks_each_rank = reader && !options().sync_module_states;
    std::vector<Shard> drawn = shards;
    std::erase_if(drawn, [&](Shard const& shard) {
      return shard.may_differ || !(asks_each_rank || shard.keeps_dtype);
    });
    bool const has_replicas = dense().groups.replicate.size() > 1 || set_up.roles.sharers() > 1;
    if (has_replicas && !drawn.empty()) copy_primaries(world, drawn);
    if (AccessCheck<Place>::is_wanted(options()))
      access_check = std::make_unique<AccessCheck<Place>>(world, set_up.classes, policies.param);
    status->reports_passes = status->keeps_replicas_equal = true;
    status->number = groups.model_number;
    status->gives_sums = options().gives_sums;
    status->ranks_per_batch = set_up.roles.sharers();
    rank_status().batch_sharers = list_sharers();
    status->hear_verdict = [this](bool const* is_skipped, NativeStream stream) {
      if (!reducer.has_begun() && averager.lacks_start()) return;
      averager.undo(is_skipped, stream_from<Place>(stream));
      if (!reducer.has_begun()) averager.settle(stream_from<Place>(stream));
    };
    rank_status().summing_models += options().gives_sums ? 1 : 0;
  }

  ~ShardingParts() {
    rank_status().summing_models -= options().gives_sums ? 1 : 0;
    ignoring_errors([&] { await_communication(groups.world.stream()); });  // the frees follow there
  }

  [[nodiscard]] ShardingPlan const& plan() const { return set_up.plan(); }
  [[nodiscard]] ClassSlices<Place> const& dense() const { return classes.front(); }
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
    auto const fingerprint = [&] {
      std::uint64_t hash = 0;
      for (std::size_t i = 0; looks && i < trained.size(); ++i)
        hash = mix(hash, trained[i]->fingerprint(stream));
      return hash;
    };
    std::uint64_t const before = fingerprint();
    refresher.run(stream);
    if (fingerprint() != before) own = Finding::stale;
    gatherer.end_write(stream);
    status->access = SourceStatus::Access::none;
    if (!looks) return;
    Finding const found = std::ranges::max(
        dense().groups.shard.host().all_gather("whether the weights were written", own));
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

  /// Holds `stream` until the reductions and the gathers so far have ended.
  void await_communication(StreamRef<Place> stream) {
    order_after(stream, groups.world.side_stream(), communicated);  // they write the gradients
    order_after(stream, gatherer.stream(), communicated);           // they read the compute copies
  }

  std::shared_ptr<SourceStatus> status = guarded_status();
  SetUp set_up;
  MeshGroups<Place> groups;
  std::vector<ClassSlices<Place>> classes;
  ModelBuffers<Place> buffers;
  ModelBuffers<Place> averaged_buffers;
  BufferAverager<Place> averager;
  Gatherer<Place> gatherer;
  Reducer<Place> reducer;
  Prefetcher prefetcher;
  /// Each class's slices of each unit's trained tensors.
  std::vector<FlatParam<Place> const*> trained;
  Refresher<Place> refresher;
  std::vector<Parameter> parameters;
  std::vector<Shard> shards;
  std::vector<Shard> flat_shards;
  /// Null unless `check_access` or AddressSanitizer asks for it.
  std::unique_ptr<AccessCheck<Place>> access_check;
  bool has_looked_for_stale_copies = false;
  /// What `sample_masters` gave when the open access began.
  std::uint64_t masters_at_access = 0;
  typename Place::Event communicated;

 private:
  [[nodiscard]] std::vector<ClassSlices<Place>> make_classes() const {
    std::vector<ClassSlices<Place>> made;
    made.reserve(set_up.classes.size());
    for (TensorClass const& each : set_up.classes) {
      made.emplace_back(ranks_with(groups.data, set_up.roles.experts.place, groups.data.rank(),
                                   !each.is_of_experts),
                        each, set_up.numerics);
    }
    return made;
  }

  [[nodiscard]] std::vector<int> list_sharers() const {
    MeshRoles const& roles = set_up.roles;
    std::vector<int> ranks;
    for (int rank = 0; rank < groups.world.size(); ++rank) {
      if (roles.place_in(roles.data, rank) == roles.data_place)
        ranks.push_back(groups.world.lineage().job_rank(rank));
    }
    return ranks;
  }

  /// Fills the lists of shards and parameters, and returns the flat buffers that they are in.
  std::vector<FlatSlices const*> list_shards() {
    std::vector<FlatSlices const*> all;
    for (ClassSlices<Place> const& each : classes) {
      for (FlatUnit<Place> const& unit : each.units) {
        unit.list(all);
        trained.push_back(&unit.trained());
      }
    }
    for (FlatSlices const* const slices : all) flat_shards.push_back(slices->flat_shard());
    all.insert(all.end(), {&buffers, &averaged_buffers});
    for (FlatSlices const* const slices : all) {
      for (Shard shard : slices->shards()) {
        // The engine writes each rank's buffers.
        shard.may_differ = slices == &buffers || slices == &averaged_buffers;
        shards.push_back(shard);
        if (shard.may_differ) flat_shards.push_back(shard);
      }
    }
    for (FlatParam<Place> const* const flat : trained) {
      auto next = flat->parameters().begin();
      for (FlatLayout::Entry const& entry : flat->layout().entries()) {
        for (std::size_t left = flat->shards_of(entry).size(); left > 0; --left)
          parameters.emplace_back(*next++).is_used = reducer.usage().flag(entry.id);
      }
    }
    return all;
  }
};

}  // namespace shardlib::detail
