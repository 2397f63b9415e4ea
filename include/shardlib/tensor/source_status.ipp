#pragma once

#include <shardlib/tensor/source_status.hpp>

#include <algorithm>

namespace shardlib {

SHARDLIB_BODY HeldValue detail::frozen_value(std::string name, TensorStatus& status) {
  auto const text = [&status]() -> std::string {
    return !status.was_ever_chosen ? "" : status.is_frozen ? "true" : "false";
  };
  auto const parse = [&status](std::string const& saved) -> std::function<void()> {
    // A choice that was made just before the load is meant for the run that follows it.
    if (saved.empty() && status.is_newly_set) return [] {};
    return [&status, saved] {
      status = {.is_frozen = saved == "true", .was_ever_chosen = !saved.empty()};
    };
  };
  return {std::move(name), text, parse};
}

SHARDLIB_BODY void detail::refuse_rows_without_ids(std::string_view table) {
  throw UsageError(quote(table),
                   " comes from a table with open ids, whose rows are in no order of ",
                   "ids. Give the destination `open_ids` too, or a tensor for ",
                   quote(concat(table, open_ids_suffix)), '.');
}

SHARDLIB_BODY RankStatus& RankStatus::of(Lineage const& group) {
  auto const make = []() -> std::shared_ptr<void> { return std::make_shared<RankStatus>(); };
  return *static_cast<RankStatus*>(group.family().attachment(make));
}

SHARDLIB_BODY void SourceStatus::require_own_weights(std::string_view verb) const {
  if (stand_ins == 0) return;
  throw UsageError(
      "cannot ", verb,
      " inside `swapped_in`, which puts the earlier weights back. Let that call end first.");
}

SHARDLIB_BODY void SourceStatus::require_unspent() const {
  if (awaited != nullptr) {
    throw UsageError(
        "a step has used these gradients, but the optimizer of ", detail::quote(awaited->name),
        " has not. Call `step` or `discard` for it too, before the next backward pass.");
  }
  if (spender != Spender::none) {
    throw UsageError(
        spender == Spender::clipper ? "the gradients have been clipped"
                                    : "the weights have been written",
        " since the last backward pass, so this one would add to spent gradients. Call "
        "`clear_gradients` after an optimizer of your own, or else `step` or `discard`.");
  }
}

SHARDLIB_BODY void SourceStatus::require_unscaled(RankStatus const& rank, bool is_lent) const {
  if (!may_be_scaled && (!is_lent || rank.lent_scales == 0)) return;
  if (is_declared_unscaled && rank.scaler_users > 0) return;
  throw UsageError(
      "a loss scaler has given out its scale, but this update would not divide it out. Call "
      "use(scaler) on the optimizer, which cannot then be in_backward. If only another model's "
      "gradients are scaled, call drop_scaler() on it.");
}

SHARDLIB_BODY void SourceStatus::begin_pass() {
  for (Consumer* const consumer : consumers) consumer->is_robbed = consumer->has_stepped = false;
  dropped = nullptr;
  has_gradients = true;
  ++passes;
}

SHARDLIB_BODY void SourceStatus::end_step(bool discards) {
  awaited = nullptr;
  for (Consumer* const consumer : consumers) {
    TensorInfo const* const tensor =
        consumer->has_stepped ? nullptr : first_with_gradient(*consumer);
    if (tensor == nullptr || is_callers_memory) continue;
    consumer->is_robbed = reports_passes;
    // An optimizer that shares a tensor with one that has stepped is an alternative to it.
    auto const is_rival = [&](Consumer const* other) {
      return other->has_stepped && std::ranges::any_of(other->tensors, [&](TensorInfo const* held) {
               return std::ranges::binary_search(consumer->tensors, held);
             });
    };
    if (!discards && std::ranges::none_of(consumers, is_rival)) awaited = tensor;
  }
  dropped = discards || awaited != nullptr ? nullptr : first_left_for_a_clipper();
}

SHARDLIB_BODY void SourceStatus::forget_gradients() {
  has_gradients = may_be_scaled = false;
  has_bad_weight = has_ignored_weights = nullptr;
  spender = Spender::none;
  awaited = nullptr;
  for (Consumer* const consumer : consumers) {
    if (std::exchange(consumer->has_stepped, false)) consumer->is_robbed = false;
  }
}

SHARDLIB_BODY void SourceStatus::refuse_spoiled() const {
  throw UsageError("a load or a transfer failed midway, so ",
                   detail::quote((*spoiled.begin())->name),
                   " may hold a mixture of old values and new. Load a sound checkpoint into it "
                   "first, or fill it by a transfer.");
}

SHARDLIB_BODY TensorInfo const* SourceStatus::first_with_gradient(Consumer const& consumer) const {
  if (reports_passes && !has_gradients) return nullptr;
  for (TensorInfo const* const tensor : consumer.tensors) {
    auto const known = tensors.find(tensor);
    if (known == tensors.end() || (known->second.is_reached && !known->second.is_frozen))
      return tensor;
  }
  return nullptr;
}

SHARDLIB_BODY TensorInfo const* SourceStatus::first_left_for_a_clipper() const {
  auto const is_waiting_clipper = [](Consumer const* consumer) {
    return consumer->tensors.empty() && !consumer->has_stepped;
  };
  if (!has_gradients || std::ranges::none_of(consumers, is_waiting_clipper)) return nullptr;
  for (auto const& known : tensors) {
    auto const has_taken_it = [&](Consumer const* consumer) {
      return consumer->has_stepped && std::ranges::binary_search(consumer->tensors, known.first);
    };
    if (known.second.is_reached && !known.second.is_frozen &&
        std::ranges::none_of(consumers, has_taken_it))
      return known.first;
  }
  return nullptr;
}

SHARDLIB_BODY std::shared_ptr<SourceStatus> detail::status_at(Family& family, void const* source) {
  auto const make = []() -> std::shared_ptr<void> { return std::make_shared<SourceStatus>(); };
  return std::static_pointer_cast<SourceStatus>(
      family.share(concat("the source at ", reinterpret_cast<std::uintptr_t>(source)), make));
}

}  // namespace shardlib
