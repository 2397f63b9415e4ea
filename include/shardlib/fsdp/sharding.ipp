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
  return parts_->units[checked(unit)].trained();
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
LocalTensor const& ShardedModelBase<Place>::local(TensorId tensor) const {
  detail::UnitLayout const& unit = layouts_of(unit_of(tensor));
  for (FlatLayout const* const layout :
       {&unit.frozen, &unit.typed, &plan().buffers, &plan().averaged_buffers}) {
    if (FlatLayout::Entry const* const entry = layout->find(tensor)) return entry->local;
  }
  return unit.trained[tensor].local;
}

template <class Place>
void ShardedModelBase<Place>::begin_backward_pass(MicroBatch const& batch,
                                                  StreamRef<Place> stream) {
  parts_->require_fresh(stream);
  parts_->reducer.begin_round(batch, stream);
}

template <class Place>
void ShardedModelBase<Place>::idle(Pass pass, StreamRef<Place> stream) {
  if (pass == Pass::backward) begin_backward_pass({.weight = 0}, stream);
  idle_units(pass, stream);
}

template <class Place>
void ShardedModelBase<Place>::mark_unused(TensorId tensor, StreamRef<Place> /*stream*/) {
  parts_->reducer.mark_unused(unit_of(tensor).index, tensor);
}

template <class Place>
void ShardedModelBase<Place>::set_frozen(Selector const& select) {
  constexpr std::string_view what = "what is frozen";
  std::vector<bool> chosen;
  std::string names;
  group().host().together(what, [&] {
    for (detail::UnitLayout const& unit : plan().units) {
      for (FlatLayout::Entry const& entry : unit.trained.entries()) {
        chosen.push_back(select && select(entry.info));
        if (chosen.back()) names += detail::quote(entry.info.name) + '\n';
      }
    }
  });
  group().host().agree(what, names);
  for (std::size_t i = 0; i < chosen.size(); ++i) parts_->reducer.set_frozen(i, chosen[i]);
}

template <class Place>
Scope ShardedModelBase<Place>::no_sync() {
  if (status()->has_outside_gradients)
    throw UsageError("no_sync needs the gradient shards, which are freed. Reduce every pass.");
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
void ShardedModelBase<Place>::prefetch(Unit unit) {
  // An open write ends on the stream of the next acquire, and only then is there anything to
  // gather.
  if (std::size_t const index = checked(unit); status()->access == SourceStatus::Access::none)
    parts_->gatherer.prefetch(index);
}

template <class Place>
void ShardedModelBase<Place>::release(Unit unit, StreamRef<Place> stream) {
  auto const& check = parts_->access_check;
  bool const is_intact = !check || check->take_weights(checked(unit), stream);
  parts_->gatherer.release(checked(unit), stream);
  if (!is_intact) check->refuse_write(unit.index);
  if (parts_->gatherer.is_held(unit.index)) return;
  parts_->prefetch(parts_->prefetcher.on_release(unit.index, parts_->reducer.has_lent(unit.index)));
}

template <class Place>
void ShardedModelBase<Place>::finish_backward(Unit unit, StreamRef<Place> stream) {
  if (status()->has_outside_gradients)
    throw UsageError("the gradient shards are freed. Call finish_backward_into.");
  if (parts_->access_check) parts_->access_check->take_gradients(checked(unit), stream);
  parts_->reducer.finish(checked(unit), stream);
}

template <class Place>
void ShardedModelBase<Place>::free_gradient_shards() {
  if (data_group().size() != group().size()) {
    throw UsageError("the model axes of the mesh (", parts_->set_up.roles.model.describe(),
                     ") need the gradient shards. Keep them, and update through `parameters()`.");
  }
  if (!status()->consumers.empty() || status()->passes > 0 || !parts_->reducer.syncs()) {
    throw UsageError(
        "an optimizer, a clipper, no_sync or a backward pass has the gradient shards. Free them "
        "right after the model is made.");
  }
  for (auto& unit : parts_->units) unit.free_gradient();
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
    // Reductions write the gradient shards, and gathers read the compute copies.
    detail::order_after(stream, parts_->side_stream(), parts_->side_done);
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
  for (auto const& unit : parts_->units) unit.trained().refresh(stream);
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
  MemoryUse const use = set_up.memory(set_up.gathers_in_place(world.shares_memory()));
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
  return draft.memory(draft.gathers_in_place(world.shares_memory()));
}

template <class Place>
detail::ShardingPlan const& ShardedModelBase<Place>::plan() const {
  return parts_->plan();
}

template <class Place>
detail::Gathered ShardedModelBase<Place>::acquire_weights(Unit unit, Pass pass,
                                                          StreamRef<Place> stream) {
  parts_->require_fresh(stream);
  if (pass == Pass::forward && !parts_->reducer.is_lending())
    parts_->reducer.note_forward(unit.index);
  if (parts_->averager.lacks_start() && !has_pending_gradients())
    parts_->gatherer.for_caller(stream,
                                [&] { parts_->averager.take_start(parts_->side_stream()); });
  // The root is visited again at the far end of a pass, where it says nothing of what is next.
  bool const moves_on = !parts_->gatherer.is_keeping() &&
                        !parts_->gatherer.is_held(checked(unit)) &&
                        (unit != root() || !parts_->gatherer.is_gathered(0));
  detail::Gathered const gathered = parts_->gatherer.acquire(checked(unit), pass, stream);
  // While gradients are out, a forward is one that is being recomputed.
  Pass const real_pass = parts_->reducer.is_lending() ? Pass::backward : pass;
  if (moves_on) parts_->prefetch(parts_->prefetcher.on_acquire(unit.index, real_pass));
  return parts_->access_check ? parts_->access_check->lend_weights(unit.index, gathered, stream)
                              : gathered;
}

template <class Place>
detail::Gathered ShardedModelBase<Place>::gather_weights(Unit unit, detail::Argument const& flat,
                                                         StreamRef<Place> stream) {
  detail::require_count("gather_into's memory", flat.count, gathered_size(unit), "`gathered_size`");
  parts_->require_fresh(stream);
  return parts_->gatherer.gather_into(unit.index, flat.data, stream);
}

template <class Place>
void ShardedModelBase<Place>::gather_codes_into(Unit unit, std::span<std::uint8_t> codes,
                                                std::span<float> scales, StreamRef<Place> stream) {
  if (BlockCodec const codec = parts_->options().gather_codec;
      codec != BlockCodec::int8 && codec != BlockCodec::fp8) {
    throw UsageError("gather_codec is ", codec,
                     ", so there are no codes of a byte each. Use int8 or fp8.");
  }
  Index const count = handle(unit).layout().size();
  detail::require_count("the codes", detail::argument<Place>(codes, "the codes").count, count,
                        "the layout's size");
  detail::require_count("the scales", detail::argument<Place>(scales, "the scales").count,
                        count / detail::block_size, "one for each 64 codes");
  parts_->require_fresh(stream);
  parts_->gatherer.gather_codes_into(unit.index, codes.data(), scales.data(), stream);
}

template <class Place>
void* ShardedModelBase<Place>::lend_gradients(Unit unit, StreamRef<Place> stream) {
  parts_->require_fresh(stream);
  void* const flat = parts_->reducer.acquire(checked(unit), stream);
  return parts_->access_check ? parts_->access_check->lend_gradients(unit.index, flat, stream)
                              : flat;
}

template <class Place>
void ShardedModelBase<Place>::cancel_prefetch(Unit unit) {
  parts_->prefetcher.cancel(unit.index);
}

template <class Place>
void ShardedModelBase<Place>::abandon_gradients(Unit unit, StreamRef<Place> stream) {
  if (parts_->access_check) parts_->access_check->take_gradients(unit.index, stream);
  parts_->reducer.abandon(unit.index, stream);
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
                     " of the model is not a buffer. Use an id that `add_buffer` returned.");
  }
  if (shard->dtype == dtype) return *shard;
  throw UsageError("the buffer ", detail::quote(shard->tensor->name), " holds ", shard->dtype,
                   ", not ", dtype, ". Ask for it as that, or change buffer_dtype.");
}

template <class Place>
void ShardedModelBase<Place>::visit_idly(Unit unit, Pass pass, StreamRef<Place> stream) {
  bool const is_backward = pass == Pass::backward;
  if (is_backward) lend_gradients(unit, stream);
  acquire_weights(unit, pass, stream);
  std::vector<std::size_t> const& inner = plan().children[unit.index];
  for (std::size_t i = 0; i < inner.size(); ++i) {
    visit_idly({inner[is_backward ? inner.size() - 1 - i : i]}, pass, stream);
  }
  release(unit, stream);
  if (is_backward) finish_backward(unit, stream);
}

}  // namespace shardlib
