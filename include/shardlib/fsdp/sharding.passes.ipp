#pragma once

#include <shardlib/fsdp/sharding.hpp>
#include <shardlib/fsdp/sharding_parts.hpp>

// The members of `ShardedModelBase` that an engine calls during a pass.

namespace shardlib {

template <class Place>
void ShardedModelBase<Place>::begin_backward_pass(MicroBatch const& batch,
                                                  StreamRef<Place> stream) {
  begin_backward_pass(parts_->reducer.only_stage(), batch, stream);
}

template <class Place>
void ShardedModelBase<Place>::begin_backward_pass(int stage, MicroBatch const& batch,
                                                  StreamRef<Place> stream) {
  require_stage(stage);
  parts_->require_fresh(stream);
  parts_->reducer.begin_round(stage, batch, stream);
}

template <class Place>
void ShardedModelBase<Place>::mark_unused(TensorId tensor, StreamRef<Place> /*stream*/) {
  parts_->reducer.mark_unused(unit_of(tensor).index, tensor);
}

template <class Place>
void ShardedModelBase<Place>::prefetch(Unit unit) {
  // An open write ends on the stream of the next acquire, and only then is there anything to
  // gather.
  if (std::size_t const index = own(unit); status()->access == SourceStatus::Access::none)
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
detail::LentUnit ShardedModelBase<Place>::acquire_weights(Unit unit, Pass pass,
                                                          StreamRef<Place> stream) {
  std::size_t const index = own(unit);
  parts_->require_fresh(stream);
  if (pass == Pass::forward && !parts_->reducer.is_lending()) parts_->reducer.note_forward(index);
  if (parts_->averager.lacks_start() && !has_pending_gradients())
    parts_->gatherer.for_caller(stream,
                                [&] { parts_->averager.take_start(parts_->gatherer.stream()); });
  // The root is visited again at the far end of a pass, where it says nothing of what is next.
  // Nor does it in a pipeline, whose stages may or may not visit it.
  bool const moves_on = !parts_->gatherer.is_keeping() && (unit != root() || stages() == 1) &&
                        !parts_->gatherer.is_held(index) &&
                        (unit != root() || !parts_->gatherer.is_gathered(0));
  detail::LentUnit const gathered = parts_->gatherer.acquire(index, pass, stream);
  // While gradients are out, a forward is one that is being recomputed.
  Pass const real_pass = parts_->reducer.is_lending() ? Pass::backward : pass;
  if (moves_on) parts_->prefetch(parts_->prefetcher.on_acquire(unit.index, real_pass));
  return parts_->access_check ? parts_->access_check->lend_weights(unit.index, gathered, stream)
                              : gathered;
}

template <class Place>
detail::LentUnit ShardedModelBase<Place>::gather_weights(Unit unit, detail::Argument const& flat,
                                                         StreamRef<Place> stream) {
  detail::require_count("gather_into's memory", flat.count, gathered_size(unit), "`gathered_size`");
  parts_->require_fresh(stream);
  return parts_->gatherer.gather_into(own(unit), flat.data, stream);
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
detail::LentUnit ShardedModelBase<Place>::lend_gradients(Unit unit, StreamRef<Place> stream) {
  parts_->require_fresh(stream);
  detail::LentUnit const flat = parts_->reducer.acquire(own(unit), stream);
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
void ShardedModelBase<Place>::idle(Pass pass, StreamRef<Place> stream) {
  idle(parts_->reducer.only_stage(), pass, stream);
}

template <class Place>
void ShardedModelBase<Place>::idle(int stage, Pass pass, StreamRef<Place> stream) {
  require_no_experts();
  if (pass == Pass::backward) begin_backward_pass(stage, {.weight = 0}, stream);
  idle_units(stage, pass, stream);
}

template <class Place>
void ShardedModelBase<Place>::idle_units(Pass pass, StreamRef<Place> stream) {
  idle_units(parts_->reducer.only_stage(), pass, stream);
}

template <class Place>
void ShardedModelBase<Place>::idle_units(int stage, Pass pass, StreamRef<Place> stream) {
  require_no_experts();
  require_stage(stage);
  visit_idly(root(), stage, pass, stream);
}

template <class Place>
void ShardedModelBase<Place>::visit_idly(Unit unit, int stage, Pass pass, StreamRef<Place> stream) {
  bool const is_backward = pass == Pass::backward;
  bool const is_visited = has_stage(unit, stage);
  if (is_visited && is_backward) lend_gradients(unit, stream);
  if (is_visited) acquire_weights(unit, pass, stream);
  std::vector<std::size_t> const& inner = plan().children[unit.index];
  for (std::size_t i = 0; i < inner.size(); ++i)
    visit_idly({inner[is_backward ? inner.size() - 1 - i : i]}, stage, pass, stream);
  if (is_visited) release(unit, stream);
  if (is_visited && is_backward) finish_backward(unit, stream);
}

template <class Place>
std::size_t ShardedModelBase<Place>::own(Unit unit) const {
  if (plan().is_own[checked(unit)]) return unit.index;
  throw UsageError("unit ", detail::quote(plan().units[unit.index].name()), " is at stage ",
                   detail::join(plan().stages_of_unit[unit.index], " and "),
                   ", on other ranks. Visit only the units of this rank's stages.");
}

template <class Place>
void ShardedModelBase<Place>::require_stage(int stage) const {
  if (has_stage(stage)) return;
  detail::OwnStages const& own = plan().stages;
  throw UsageError("this rank does not have stage ", stage, ". Of the model's ", own.count,
                   ", it has those that leave ", own.place, " when divided by ", own.places, '.');
}

template <class Place>
void ShardedModelBase<Place>::require_no_experts() const {
  if (!has_experts()) return;
  throw UsageError(
      "a rank cannot idle, because other ranks' tokens need its experts. Make the usual passes "
      "with "
      "no tokens, and give begin_backward_pass a weight of 0.");
}

}  // namespace shardlib
