#pragma once

#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/flat_unit.hpp>
#include <shardlib/fsdp/initialiser.hpp>
#include <shardlib/tensor/ledger.hpp>

#include <utility>
#include <vector>

namespace shardlib {
namespace detail {

/// The members of a `FlatParamHandleBase`, which users' files need not see. All communication,
/// and the allocation of whole buffers, is on the group's side stream.
template <class Place>
struct HandleParts {
  /// How far the sum in the gradient slice has come since it was cleared.
  enum class Sum : std::uint8_t { empty, growing, complete };

  /// The whole weights or the whole gradient. It is live even if its unit has no elements.
  struct Whole {
    void drop() {
      memory = {};
      is_live = false;
      ++frees;
    }

    Buffer<std::byte, Place> memory;
    bool is_live = false;
    Index frees = 0;
  };

  /// Collective. Every rank has the same layout, and room for it, or else every rank throws.
  static UnitLayout agreed_layout(Group<Place> const& ranks, ModelInfo const& model,
                                  Numerics const& numerics, FlatParamOptions const& options) {
    constexpr std::string_view what = "the set-up of FlatParamHandle";
    std::vector<UnitLayout> made;
    ranks.host().together(what, [&] { made.push_back(lay_out(ranks, model, numerics, options)); });
    ranks.host().agree(what, concat(numerics.describe(), "seed ", options.seed, "\ninitial_values ",
                                    bool{options.initial_values}, "\nunit ",
                                    quote(made.front().name()), '\n', made.front().describe()));
    ranks.require_memory(quote(made.front().name()), peak(made.front(), numerics).total());
    return std::move(made.front());
  }

  static UnitLayout lay_out(Group<Place> const& ranks, ModelInfo const& model,
                            Numerics const& numerics, FlatParamOptions const& options) {
    UnitSpec const unit = options.unit.value_or(whole_model(model, "root"));
    for (TensorId const id : unit.tensors) {
      if (!model.is_buffer(id)) continue;
      throw UsageError(quote(model[id].name),
                       " is a buffer, and a FlatParamHandle holds only what is sharded. List the "
                       "other tensors in the option `unit`.");
    }
    return {model, unit, ranks.size(), numerics.param, names_of(model)};
  }

  static MemoryUse peak(UnitLayout const& unit, Numerics const& numerics) {
    MemoryUse use{.gather_buffers = bytes_of(unit.gathered_size(), numerics.param),
                  .gradient_buffers = bytes_of(unit.trained.size(), numerics.param) +
                                      numerics.scratch_bytes(unit.trained.size())};
    count_slices(unit, {numerics.param}, use);
    return use;
  }

  /// Collective.
  HandleParts(Group<Place> const& ranks, ModelInfo const& model, Policies<Place> const& chosen,
              FlatParamOptions const& options, InitRunner run_init)
      : group{ranks},
        side{ranks.side_stream()},
        policies{chosen.offered_by(ranks)},
        layout{agreed_layout(ranks, model, policies, options)},
        slices{ranks, layout, {policies.param}},
        ledger{ranks, MeshShape{{{"replicate", 1}, {"shard", ranks.size()}}}, false},
        last_use{ranks.stream()} {
    std::vector<FlatSlices const*> all;
    slices.list(all);
    for (FlatSlices const* const each : all)
      shards.insert(shards.end(), each->shards().begin(), each->shards().end());
    initialise_slices<Place>(ranks, all, {model, run_init, options.seed, options.initial_values});
    ranks.reserve_scratch(policies.scratch_bytes(layout.trained.size()), side);
    status->reports_passes = status->keeps_replicas_equal = true;
    status->number = ranks.lineage().number_a_source();
  }

  ~HandleParts() { last_use.try_record(side); }

  void on_side(StreamRef<Place> stream, Callback<void()> work) {
    run_between(stream, side, handed_over, work);
  }
  /// Orders the side stream and `stream` after each other's work so far.
  void meet(StreamRef<Place> stream) {
    on_side(stream, [] {});
  }

  [[nodiscard]] Buffer<std::byte, Place> allocate(Index count) const {
    return {static_cast<Index>(bytes_of(count, policies.param)), side, group.allocator()};
  }

  void require_gathered(std::string_view call) const {
    if (weights.is_live) return;
    throw UsageError(call, ": ", quote(layout.name()), " is not gathered. Call `gather` first.");
  }

  void require_at_rest(std::string_view call) const {
    if (weights.is_live)
      throw UsageError(call, ": ", quote(layout.name()), " is still gathered. Call `free` first.");
    if (!gradients.is_live) return;
    throw UsageError(
        call, ": the gradients of ", quote(layout.name()),
        " have not been reduced. Call `reduce` first, with a weight of 0 to drop them.");
  }

  [[nodiscard]] Parameter const& accessed(TensorId id) const {
    FlatLayout::Entry const& entry = layout.trained_entry(id);
    if (status->access != SourceStatus::Access::none)
      return slices.trained().parameters().data()[&entry - layout.trained.entries().data()];
    throw UsageError("the slice of ", quote(entry.info.name),
                     " cannot be accessed now. Call `begin_access` first.");
  }

  std::shared_ptr<SourceStatus> status = guarded_status();
  Group<Place> group;
  StreamRef<Place> side;
  Policies<Place> policies;
  UnitLayout layout;
  FlatUnit<Place> slices;
  Ledger<Place> ledger;
  std::vector<Shard> shards;
  Whole weights;
  Whole gradients;
  Sum sum = Sum::empty;
  Index version = 0;
  typename Place::Event handed_over;
  LastUse<Place> last_use;
};

}  // namespace detail

template <class Place>
FlatParamHandleBase<Place>::FlatParamHandleBase(Group<Place> const& ranks, ModelInfo const& model,
                                                detail::Policies<Place> const& policies,
                                                FlatParamOptions const& options,
                                                detail::InitRunner run_init)
    : parts_{
          std::make_unique<detail::HandleParts<Place>>(ranks, model, policies, options, run_init)} {
  end_write(ranks.stream());
  ranks.synchronize(ranks.stream());
}

template <class Place>
FlatParamHandleBase<Place>::~FlatParamHandleBase() {}

template <class Place>
MemoryUse FlatParamHandleBase<Place>::memory_for(Group<Place> const& ranks, ModelInfo const& model,
                                                 detail::Policies<Place> const& policies,
                                                 FlatParamOptions const& options) {
  using Parts = detail::HandleParts<Place>;
  return Parts::peak(Parts::lay_out(ranks, model, policies, options), policies.offered_by(ranks));
}

template <class Place>
MemoryUse FlatParamHandleBase<Place>::memory() const {
  MemoryUse use = parts_->peak(parts_->layout, parts_->policies);
  use.gather_buffers = parts_->weights.memory.bytes();
  use.gradient_buffers =
      parts_->gradients.memory.bytes() + parts_->policies.scratch_bytes(layout().size());
  return use;
}

template <class Place>
void FlatParamHandleBase<Place>::gather_weights(StreamRef<Place> stream) {
  auto& parts = *parts_;
  status()->require_sound();
  if (is_gathered()) return parts.meet(stream);
  parts.on_side(stream, [&] {
    parts.weights.memory = parts.allocate(parts.layout.gathered_size());
    if (std::exchange(status()->access, SourceStatus::Access::none) != SourceStatus::Access::none)
      parts.slices.trained().refresh(parts.side);
    detail::imply_source(parts.group, parts.group, status()->number);
    parts.slices.gather(parts.weights.memory.data(), parts.side);
  });
  parts.weights.is_live = true;
}

template <class Place>
detail::LentUnit FlatParamHandleBase<Place>::lend_weights() const {
  parts_->require_gathered("weights");
  auto const& whole = parts_->weights;
  return {&parts_->layout, parts_->layout.split(whole.memory.data()), &whole.frees, whole.frees};
}

template <class Place>
detail::LentUnit FlatParamHandleBase<Place>::lend_gradients(StreamRef<Place> stream) {
  auto& whole = parts_->gradients;
  if (!whole.is_live) parts_->require_gathered("gradients");
  parts_->on_side(stream, [&] {
    if (whole.is_live) return;
    whole.memory = parts_->allocate(layout().size());
    Place::zero(whole.memory.data(), whole.memory.bytes(), parts_->side);
    whole.is_live = true;
  });
  return {&parts_->layout, {whole.memory.data()}, &whole.frees, whole.frees};
}

template <class Place>
void FlatParamHandleBase<Place>::reduce(MicroBatch const& batch, StreamRef<Place> stream) {
  using Sum = typename detail::HandleParts<Place>::Sum;
  auto& parts = *parts_;
  if (!parts.gradients.is_live) {
    throw UsageError("reduce: ", detail::quote(layout().name()),
                     " has no gradients to reduce. Call `gather` and `gradients` first.");
  }
  status()->require_unspent();
  if (parts.sum == Sum::complete) {
    throw UsageError("reduce: `begin_access` has completed the gradients of ",
                     detail::quote(layout().name()), ". Call `clear_gradients` first.");
  }
  detail::imply_source(parts.group, parts.group, status()->number);
  parts.ledger.add(batch, false, true, stream, parts.side);
  parts.on_side(stream, [&] {
    std::span const slice{static_cast<float*>(parts.slices.trained().gradient_slice()),
                          static_cast<std::size_t>(layout().slice_size())};
    if (slice.empty()) return;
    parts.policies.of_params.reduce_scatter(parts.group, parts.gradients.memory.data(), slice,
                                            {.accumulate = parts.sum == Sum::growing,
                                             .weights = parts.ledger.shard_weights(),
                                             .label = layout().name()},
                                            parts.side);
  });
  parts.gradients.drop();
  parts.sum = Sum::growing;
  ++parts.version;
  status()->begin_pass();
  status()->may_be_scaled |= RankStatus::of(parts.group.lineage()).lent_scales > 0;
}

template <class Place>
void FlatParamHandleBase<Place>::free(StreamRef<Place> stream) {
  parts_->meet(stream);
  parts_->weights.drop();
}

template <class Place>
std::span<float> FlatParamHandleBase<Place>::master(TensorId tensor) const {
  Shard const& shard = parts_->accessed(tensor).master;
  return {static_cast<float*>(shard.data), static_cast<std::size_t>(shard.part.size())};
}

template <class Place>
std::span<float> FlatParamHandleBase<Place>::gradient(TensorId tensor) const {
  return {static_cast<float*>(parts_->accessed(tensor).gradient), master(tensor).size()};
}

template <class Place>
void FlatParamHandleBase<Place>::begin_access(StreamRef<Place> stream) {
  status()->require_sound();
  parts_->require_at_rest("the slices cannot be accessed yet");
  parts_->meet(stream);
  parts_->ledger.settle(stream);
  if (has_pending_gradients()) {
    parts_->sum = detail::HandleParts<Place>::Sum::complete;
  } else {
    parts_->slices.trained().zero_gradient(stream);
  }
  status()->access = SourceStatus::Access::open;
}

template <class Place>
void FlatParamHandleBase<Place>::end_write(StreamRef<Place> stream) {
  parts_->require_at_rest("the slices cannot be written yet");
  parts_->slices.trained().refresh(stream);
  end_update(stream);
}

template <class Place>
void FlatParamHandleBase<Place>::end_update(StreamRef<Place> stream) {
  parts_->require_at_rest("the slices cannot be written yet");
  parts_->meet(stream);
  status()->access = SourceStatus::Access::none;
}

template <class Place>
void FlatParamHandleBase<Place>::clear_gradients(StreamRef<Place> stream) {
  parts_->meet(stream);
  parts_->ledger.clear();
  parts_->sum = detail::HandleParts<Place>::Sum::empty;
  ++parts_->version;
  status()->forget_gradients();
}

template <class Place>
FlatLayout const& FlatParamHandleBase<Place>::layout() const {
  return parts_->layout.trained;
}

template <class Place>
bool FlatParamHandleBase<Place>::is_gathered() const {
  return parts_->weights.is_live;
}

template <class Place>
std::span<Shard const> FlatParamHandleBase<Place>::shards() const {
  return parts_->shards;
}

template <class Place>
std::span<Parameter const> FlatParamHandleBase<Place>::parameters() const {
  return parts_->slices.trained().parameters();
}

template <class Place>
Group<Place> const& FlatParamHandleBase<Place>::group() const {
  return parts_->group;
}

template <class Place>
Totals const* FlatParamHandleBase<Place>::totals() const {
  return parts_->ledger.totals();
}

template <class Place>
Index FlatParamHandleBase<Place>::gradient_version() const {
  return parts_->version;
}

template <class Place>
bool FlatParamHandleBase<Place>::has_pending_gradients() const {
  return parts_->sum != detail::HandleParts<Place>::Sum::empty;
}

template <class Place>
std::shared_ptr<SourceStatus> const& FlatParamHandleBase<Place>::status() const {
  return parts_->status;
}

}  // namespace shardlib
