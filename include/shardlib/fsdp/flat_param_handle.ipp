#pragma once

#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/flat_unit.hpp>
#include <shardlib/fsdp/initialiser.hpp>
#include <shardlib/fsdp/mesh_roles.hpp>
#include <shardlib/tensor/ledger.hpp>

#include <utility>
#include <vector>

namespace shardlib {
namespace detail {

/// Lays out the tensors that a `FlatParamHandle` is to hold, in a slice for each rank.
inline UnitLayout handle_layout(int slices, Lineage const& ranks, ModelInfo const& model,
                                Numerics const& numerics, FlatParamOptions const& options) {
  UnitSpec const unit = options.unit.value_or(whole_model(model, "root"));
  for (TensorId const id : unit.tensors) {
    require_axes(model, id, {}, ranks);
    if (!model.is_buffer(id)) continue;
    throw UsageError(quote(model[id].name),
                     " is a buffer, and a FlatParamHandle holds only what is sharded. List the "
                     "other tensors in the option `unit`.");
  }
  return {model, unit, slices, numerics.param, names_of(model)};
}

/// The most that a rank of a `FlatParamHandle` holds.
inline MemoryUse handle_peak(UnitLayout const& unit, Numerics const& numerics) {
  MemoryUse use{.gather_buffers = bytes_of(unit.gathered_size(), numerics.param),
                .gradient_buffers = bytes_of(unit.trained.size(), numerics.param) +
                                    numerics.scratch_bytes(unit.trained.size())};
  count_slices(unit, {numerics.param}, use);
  return use;
}

/// Collective. Every rank has the same layout, and room for it, or else every rank throws.
template <class Place>
UnitLayout agreed_handle_layout(Group<Place> const& ranks, ModelInfo const& model,
                                Numerics const& numerics, FlatParamOptions const& options) {
  constexpr std::string_view what = "the set-up of FlatParamHandle";
  std::vector<UnitLayout> made;
  ranks.host().together(what, [&] {
    made.push_back(handle_layout(ranks.size(), ranks.lineage(), model, numerics, options));
  });
  ranks.host().agree(what, concat(numerics.describe(), "seed ", options.seed, "\ninitial_values ",
                                  bool{options.initial_values}, "\nunit ",
                                  quote(made.front().name()), '\n', made.front().describe()));
  ranks.require_memory(quote(made.front().name()), handle_peak(made.front(), numerics).total());
  return std::move(made.front());
}

}  // namespace detail

template <class Place>
FlatParamHandleBase<Place>::FlatParamHandleBase(Group<Place> const& ranks, ModelInfo const& model,
                                                detail::Policies<Place> const& policies,
                                                FlatParamOptions const& options,
                                                detail::InitRunner run_init)
    : group_{ranks},
      side_{ranks.side_stream()},
      policies_{policies.offered_by(ranks)},
      layout_{detail::agreed_handle_layout(ranks, model, policies_, options)},
      slices_{std::make_unique<detail::FlatUnit<Place>>(ranks, layout_,
                                                        detail::SliceFormat{policies.param})},
      ledger_{std::make_unique<detail::Ledger<Place>>(
          ranks, MeshShape{{{"replicate", 1}, {"shard", ranks.size()}}}, false)},
      last_use_{ranks.stream()} {
  std::vector<FlatSlices const*> all;
  slices_->list(all);
  for (FlatSlices const* const each : all)
    shards_.insert(shards_.end(), each->shards().begin(), each->shards().end());
  detail::initialise_slices<Place>(ranks, all,
                                   {model, run_init, options.seed, options.initial_values});
  ranks.reserve_scratch(policies_.scratch_bytes(layout().size()), side_);
  status_->reports_passes = status_->keeps_replicas_equal = status_->is_a_unit = true;
  status_->number = ranks.lineage().number_a_source();
  end_write(ranks.stream());
  ranks.synchronize(ranks.stream());
}

template <class Place>
FlatParamHandleBase<Place>::~FlatParamHandleBase() {
  last_use_.try_record(side_);
}

template <class Place>
MemoryUse FlatParamHandleBase<Place>::memory_for(Group<Place> const& ranks, ModelInfo const& model,
                                                 detail::Policies<Place> const& policies,
                                                 FlatParamOptions const& options) {
  return detail::handle_peak(
      detail::handle_layout(ranks.size(), ranks.lineage(), model, policies, options),
      policies.offered_by(ranks));
}

template <class Place>
MemoryUse FlatParamHandleBase<Place>::memory() const {
  MemoryUse use = detail::handle_peak(layout_, policies_);
  use.gather_buffers = weights_.memory.bytes();
  use.gradient_buffers = gradients_.memory.bytes() + policies_.scratch_bytes(layout().size());
  return use;
}

template <class Place>
void FlatParamHandleBase<Place>::gather_weights(StreamRef<Place> stream) {
  status_->require_sound();
  if (is_gathered()) return meet(stream);
  detail::run_between(stream, side_, handed_over_, [&] {
    weights_.memory = allocate(layout_.gathered_size());
    if (std::exchange(status_->access, SourceStatus::Access::none) != SourceStatus::Access::none)
      slices_->trained().refresh(side_);
    detail::imply_source(group_, group_, status_->number);
    slices_->gather(weights_.memory.data(), side_);
  });
  weights_.is_live = true;
}

template <class Place>
detail::LentUnit FlatParamHandleBase<Place>::lend_weights() const {
  require_gathered("weights");
  return {&layout_, layout_.split(weights_.memory.data()), &weights_.frees, weights_.frees};
}

template <class Place>
detail::LentUnit FlatParamHandleBase<Place>::lend_gradients(StreamRef<Place> stream) {
  if (!gradients_.is_live) require_gathered("gradients");
  detail::run_between(stream, side_, handed_over_, [&] {
    if (gradients_.is_live) return;
    gradients_.memory = allocate(layout().size());
    Place::zero(gradients_.memory.data(), gradients_.memory.bytes(), side_);
    gradients_.is_live = true;
  });
  return {&layout_, {gradients_.memory.data()}, &gradients_.frees, gradients_.frees};
}

template <class Place>
void FlatParamHandleBase<Place>::reduce(MicroBatch const& batch, StreamRef<Place> stream) {
  if (!gradients_.is_live) {
    throw UsageError("reduce: ", detail::quote(layout().name()),
                     " has no gradients to reduce. Call `gather` and `gradients` first.");
  }
  status_->require_unspent();
  if (sum_ == Sum::complete) {
    throw UsageError("reduce: `begin_access` has completed the gradients of ",
                     detail::quote(layout().name()), ". Call `clear_gradients` first.");
  }
  detail::imply_source(group_, group_, status_->number);
  ledger_->add(batch, false, true, stream, side_);
  detail::run_between(stream, side_, handed_over_, [&] {
    std::span const slice{static_cast<float*>(slices_->trained().gradient_slice()),
                          static_cast<std::size_t>(layout().slice_size())};
    if (slice.empty()) return;
    policies_.of_params.reduce_scatter(group_, gradients_.memory.data(), slice,
                                       {.accumulate = sum_ == Sum::growing,
                                        .weights = ledger_->shard_weights(),
                                        .label = layout().name()},
                                       side_);
  });
  gradients_.drop();
  sum_ = Sum::growing;
  ++version_;
  status_->begin_pass();
  status_->may_be_scaled |= RankStatus::of(group_.lineage()).lent_scales > 0;
}

template <class Place>
void FlatParamHandleBase<Place>::free(StreamRef<Place> stream) {
  meet(stream);
  weights_.drop();
}

template <class Place>
std::span<float> FlatParamHandleBase<Place>::master(TensorId tensor) const {
  Shard const& shard = accessed(tensor).master;
  return {static_cast<float*>(shard.data), static_cast<std::size_t>(shard.part.size())};
}

template <class Place>
std::span<float> FlatParamHandleBase<Place>::gradient(TensorId tensor) const {
  return {static_cast<float*>(accessed(tensor).gradient), master(tensor).size()};
}

template <class Place>
void FlatParamHandleBase<Place>::begin_access(StreamRef<Place> stream) {
  status_->require_sound();
  require_at_rest("the slices cannot be accessed yet");
  meet(stream);
  ledger_->settle(stream);
  if (has_pending_gradients()) {
    sum_ = Sum::complete;
  } else {
    slices_->trained().zero_gradient(stream);
  }
  status_->access = SourceStatus::Access::open;
}

template <class Place>
void FlatParamHandleBase<Place>::end_write(StreamRef<Place> stream) {
  require_at_rest("the slices cannot be written yet");
  slices_->trained().refresh(stream);
  end_update(stream);
}

template <class Place>
void FlatParamHandleBase<Place>::end_update(StreamRef<Place> stream) {
  require_at_rest("the slices cannot be written yet");
  meet(stream);
  status_->access = SourceStatus::Access::none;
}

template <class Place>
void FlatParamHandleBase<Place>::clear_gradients(StreamRef<Place> stream) {
  meet(stream);
  ledger_->clear();
  sum_ = Sum::empty;
  ++version_;
  status_->forget_gradients();
}

template <class Place>
std::span<Parameter const> FlatParamHandleBase<Place>::parameters() const {
  return slices_->trained().parameters();
}

template <class Place>
Totals const* FlatParamHandleBase<Place>::totals() const {
  return ledger_->totals();
}

template <class Place>
void FlatParamHandleBase<Place>::meet(StreamRef<Place> stream) {
  detail::run_between(stream, side_, handed_over_, [] {});
}

template <class Place>
void FlatParamHandleBase<Place>::require_gathered(std::string_view call) const {
  if (weights_.is_live) return;
  throw UsageError(call, ": ", detail::quote(layout_.name()),
                   " is not gathered. Call `gather` first.");
}

template <class Place>
void FlatParamHandleBase<Place>::require_at_rest(std::string_view call) const {
  if (weights_.is_live)
    throw UsageError(call, ": ", detail::quote(layout_.name()),
                     " is still gathered. Call `free` first.");
  if (!gradients_.is_live) return;
  throw UsageError(call, ": the gradients of ", detail::quote(layout_.name()),
                   " have not been reduced. Call `reduce` first, with a weight of 0 to drop them.");
}

template <class Place>
Parameter const& FlatParamHandleBase<Place>::accessed(TensorId id) const {
  FlatLayout::Entry const& entry = layout_.trained_entry(id);
  if (status_->access != SourceStatus::Access::none)
    return slices_->trained().parameters().data()[&entry - layout_.trained.entries().data()];
  throw UsageError("the slice of ", detail::quote(entry.info.name),
                   " cannot be accessed now. Call `begin_access` first.");
}

}  // namespace shardlib
