#pragma once

#include <shardlib/fsdp/sharding.hpp>
#include <shardlib/fsdp/sharding_parts.hpp>

#include <cstdint>
#include <vector>

namespace shardlib {

template <class Place>
ShardedModelBase<Place>::~ShardedModelBase() {}

template <class Place>
MemoryUse ShardedModelBase<Place>::memory() const {
  MemoryUse use = parts_->set_up.memory(false);
  use.gather_buffers = parts_->gatherer.bytes();
  if (status()->has_outside_gradients) {
    if (use.offloaded > 0) use.offloaded -= use.gradients;
    use.gradients = 0;
  }
  use.gradient_buffers += parts_->reducer.sum_bytes();
  return use;
}

template <class Place>
FlatSlices const& ShardedModelBase<Place>::handle(Unit unit) const {
  if (has_experts()) {
    detail::LentUnit{.layout = &plan().units[checked(unit)],
                     .buffers = {},
                     .expert_layout = &parts_->set_up.classes.back().plan.units[unit.index]}
        .require_flat();
  }
  return parts_->dense().units[checked(unit)].trained();
}

template <class Place>
bool ShardedModelBase<Place>::has_experts() const {
  return parts_->classes.size() > 1;
}

template <class Place>
int ShardedModelBase<Place>::gradient_sources() const {
  return parts_->set_up.classes.back().sources;
}

template <class Place>
Index ShardedModelBase<Place>::gathered_size(Unit unit) const {
  Index size = 0;
  for (auto const& each : parts_->set_up.classes)
    size += each.plan.units[checked(unit)].gathered_size();
  return size;
}

template <class Place>
Unit ShardedModelBase<Place>::unit(std::string_view name) const {
  for (std::size_t index = 0; index < unit_count(); ++index) {
    if (plan().units[index].name() == name) return {index};
  }
  throw UsageError("there is no unit ", detail::quote(name), ". Use a prefix that was wrapped.");
}

template <class Place>
Unit ShardedModelBase<Place>::unit_of(TensorId tensor) const {
  if (tensor.index < plan().unit_of.size()) return {plan().unit_of[tensor.index]};
  throw UsageError("this TensorId is not from this model. Use one that its `add` returned.");
}

template <class Place>
LocalTensor const& ShardedModelBase<Place>::local(TensorId tensor, Index own_grain) const {
  FlatLayout::Entry const& entry = parts_->set_up.entry_of(unit_of(tensor).index, tensor);
  return entry.grains[detail::checked_grain(entry.info, own_grain, entry.grains.size())];
}

template <class Place>
void ShardedModelBase<Place>::set_frozen(Selector const& select) {
  constexpr std::string_view what = "what is frozen";
  std::vector<std::pair<TensorId, bool>> choices;
  std::string names;
  group().host().together(what, [&] {
    for (FlatSlices const* const flat : parts_->trained) {
      for (FlatLayout::Entry const& entry : flat->layout().entries()) {
        choices.emplace_back(entry.id, select && select(entry.info));
        if (choices.back().second) names += detail::quote(entry.info.name) + '\n';
      }
    }
  });
  group().host().agree(what, names);
  for (auto const& [id, is_frozen] : choices) parts_->reducer.set_frozen(id, is_frozen);
}

template <class Place>
Scope ShardedModelBase<Place>::no_sync() {
  if (status()->has_outside_gradients)
    throw UsageError("no_sync needs the gradient shards, which are freed. Reduce every pass.");
  if (grains() > 0) {
    throw UsageError(
        "the model is cut into grains, for the same bits on any mesh, but no_sync gives bits that "
        "depend on the ranks. Reduce every pass, or do without grains.");
  }
  return Scope{
      [this, before = parts_->reducer.set_syncs(false)] { parts_->reducer.set_syncs(before); }};
}

template <class Place>
Scope ShardedModelBase<Place>::keep_gathered() {
  parts_->require_fresh(group().stream());
  parts_->gatherer.keep_all(group().host());
  return Scope{[this] { parts_->gatherer.stop_keeping(); }};
}

template <class Place>
void ShardedModelBase<Place>::purge() {
  parts_->gatherer.purge();
}

template <class Place>
void ShardedModelBase<Place>::free_gradient_shards() {
  if (data_group().size() != group().size() || has_experts() || stages() > 1) {
    throw UsageError("the tensors that are placed on the mesh (",
                     parts_->set_up.roles.mesh.describe(),
                     ") need the gradient shards. Keep them, and update through `parameters()`.");
  }
  if (!status()->consumers.empty() || status()->passes > 0 || !parts_->reducer.syncs()) {
    throw UsageError(
        "an optimizer, a clipper, no_sync or a backward pass has the gradient shards. Free them "
        "right after the model is made.");
  }
  for (auto& unit : parts_->classes.front().units) unit.free_gradient();
  for (Parameter& parameter : parts_->parameters) parameter.gradient = nullptr;
  status()->has_outside_gradients = true;
}

template <class Place>
void ShardedModelBase<Place>::finish_backward_into(Unit unit, void* slice, bool adds,
                                                   StreamRef<Place> stream) {
  if (!status()->has_outside_gradients)
    throw UsageError("the model has its own gradient shards. Call free_gradient_shards first.");
  if (handle(unit).layout().size() > 0) {
    if (slice == nullptr || reinterpret_cast<std::uintptr_t>(slice) % 64 != 0)
      throw UsageError("the gradient slice is null or not aligned. Align it to 64 bytes.");
    Place::require_accessible(slice, "the gradient slice");
  }
  if (parts_->access_check) parts_->access_check->take_gradients(unit.index, stream);
  parts_->reducer.finish_into(unit.index, slice, adds, stream);
}

template <class Place>
std::span<Shard const> ShardedModelBase<Place>::shards() const {
  return parts_->shards;
}

template <class Place>
std::span<Parameter const> ShardedModelBase<Place>::parameters() const {
  return parts_->parameters;
}

template <class Place>
Group<Place> const& ShardedModelBase<Place>::group() const {
  return parts_->groups.world;
}

template <class Place>
Group<Place> const& ShardedModelBase<Place>::data_group() const {
  return parts_->groups.data;
}

template <class Place>
Group<Place> const& ShardedModelBase<Place>::pipeline_group() {
  std::optional<Group<Place>>& line = parts_->groups.pipeline;
  return line ? *line : line.emplace(parts_->groups.line_of_pipeline());
}

template <class Place>
Totals const* ShardedModelBase<Place>::totals() const {
  return parts_->reducer.ledger().totals();
}

template <class Place>
Index ShardedModelBase<Place>::gradient_version() const {
  return parts_->reducer.version();
}

template <class Place>
void ShardedModelBase<Place>::begin_access(StreamRef<Place> stream) {
  status()->require_sound();
  parts_->gatherer.begin_write(stream);
  bool const has_trained = parts_->reducer.complete(stream);
  {
    TraceSpan const span = group().trace_wait("for the last reductions", stream);
    parts_->await_communication(stream);
  }
  parts_->reducer.settle(stream);
  if (has_trained)
    parts_->averager.average(parts_->reducer.ledger().had_data() + data_group().rank(), stream);
  if (status()->access == SourceStatus::Access::none)
    parts_->masters_at_access = parts_->sample_masters();
  status()->access = SourceStatus::Access::open;
}

template <class Place>
void ShardedModelBase<Place>::end_write(StreamRef<Place> stream) {
  parts_->refresher.run(stream);
  if (!has_pending_gradients()) parts_->averager.settle(stream);
  end_update(stream);
  status()->access = SourceStatus::Access::none;
}

template <class Place>
void ShardedModelBase<Place>::end_update(StreamRef<Place> stream) {
  parts_->gatherer.end_write(stream);
  parts_->gatherer.forget_addresses();
  if (has_pending_gradients()) status()->spender = SourceStatus::Spender::outside_writer;
}

template <class Place>
void ShardedModelBase<Place>::clear_gradients(StreamRef<Place> stream) {
  if (has_pending_gradients() && !parts_->reducer.is_lending()) parts_->averager.settle(stream);
  // On a CPU, an outside optimizer gets this far even with no `begin_access` and no `end_write`.
  if (Place::memory == Memory::host && has_pending_gradients() &&
      status()->spender != SourceStatus::Spender::outside_writer)
    status()->access = SourceStatus::Access::open;
  parts_->reducer.clear(stream);
}

template <class Place>
std::span<Shard const> ShardedModelBase<Place>::flat_shards() const {
  return parts_->flat_shards;
}

template <class Place>
std::string ShardedModelBase<Place>::flat_layout() const {
  std::string text;
  for (auto const& each : parts_->set_up.classes) text += each.plan.describe_units();
  return text;
}

template <class Place>
bool ShardedModelBase<Place>::has_pending_gradients() const {
  return parts_->reducer.has_begun();
}

template <class Place>
ShardedModelBase<Place>::ShardedModelBase(Group<Place> const& world, MeshShape const& mesh,
                                          ModelInfo const& model, detail::UnitLister units,
                                          detail::Policies<Place> const& policies,
                                          ShardingOptions const& options,
                                          detail::InitRunner run_init) {
  detail::Policies<Place> const offered = policies.offered_by(world);
  world.host().together("the mesh of FullySharded", [&] {
    for (std::size_t id = 0; id < model.tensors().size(); ++id)
      detail::require_axes(model, {id}, mesh, world.lineage());
  });
  auto set_up = detail::SetUp::agreed(world.host(), mesh, model, units, offered, options);
  MemoryUse const use = set_up.memory(world.shares_memory());
  world.require_memory("the model", use.total() - use.offloaded);
  parts_ = std::make_unique<detail::ShardingParts<Place>>(world, model, std::move(set_up), offered,
                                                          run_init);
  end_write(world.stream());
  world.synchronize(world.stream());
}

template <class Place>
MemoryUse ShardedModelBase<Place>::memory_for(Group<Place> const& world, MeshShape const& mesh,
                                              ModelInfo const& model, detail::UnitLister units,
                                              detail::Policies<Place> const& policies,
                                              ShardingOptions const& options) {
  auto const draft =
      detail::SetUp::make(mesh, world.rank(), detail::SetUp::hosts_for(world.host(), options),
                          model, units(), policies.offered_by(world), options);
  return draft.memory(world.shares_memory());
}

template <class Place>
detail::ShardingPlan const& ShardedModelBase<Place>::plan() const {
  return parts_->plan();
}

template <class Place>
std::shared_ptr<SourceStatus> const& ShardedModelBase<Place>::status() const {
  return parts_->status;
}

template <class Place>
Shard const& ShardedModelBase<Place>::buffer_shard(TensorId tensor, DType dtype) const {
  Shard const* shard = parts_->buffers.find(tensor);
  if (shard == nullptr) shard = parts_->averaged_buffers.find(tensor);
  if (shard == nullptr) {
    throw UsageError("tensor number ", tensor.index,
                     " of the model is not a buffer of this rank's stages. Use an id that "
                     "`add_buffer` returned.");
  }
  if (shard->dtype == dtype) return *shard;
  throw UsageError("the buffer ", detail::quote(shard->tensor->name), " holds ", shard->dtype,
                   ", not ", dtype, ". Ask for it as that, or change buffer_dtype.");
}

}  // namespace shardlib
