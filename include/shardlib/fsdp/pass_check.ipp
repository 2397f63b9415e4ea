#pragma once

#include <shardlib/fsdp/pass_check.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY void PassCheck::begin_round(std::optional<std::size_t> repeated) {
  earlier_ = find();
  // The forward of that unit alone may be a recomputation, unless its backward closed the pass.
  is_in_doubt_ =
      repeated && (!forwarded_ || (forwarded_ == repeated && last_finished_ != repeated));
  for (UnitState& unit : units_) unit = {.was_visited = unit.is_visited};
}

SHARDLIB_BODY void PassCheck::finish(std::size_t unit) {
  units_[unit].is_visited = true;
  units_[unit].is_abandoned = false;
  forwarded_.reset();
  last_finished_ = unit;
}

SHARDLIB_BODY void PassCheck::clear() {
  std::ranges::fill(units_, UnitState{});
  earlier_ = {};
  is_in_doubt_ = false;
}

SHARDLIB_BODY bool PassCheck::is_void() const {
  return std::ranges::any_of(units_, &UnitState::is_abandoned) &&
         std::ranges::none_of(units_, &UnitState::is_visited);
}

SHARDLIB_BODY PassCheck::Finding PassCheck::find() const {
  for (std::size_t unit = 0; earlier_.fault == Fault::none && unit < units_.size(); ++unit) {
    if (units_[unit].is_abandoned) return {Fault::unfinished, unit};
    if (is_in_doubt_ && units_[unit].is_visited != units_[unit].was_visited)
      return {Fault::ambiguous, unit};
  }
  return earlier_;
}

SHARDLIB_BODY void PassCheck::require_sound() const {
  auto const [fault, unit] = find();
  if (fault == Fault::unfinished) {
    throw UsageError("the backward of unit ", quote(layouts_[unit].name()),
                     " threw, so a micro-batch lacks some of its gradients. Call `discard`.");
  }
  if (fault == Fault::none) return;
  throw UsageError(
      "some unit has had two backwards where ", quote(layouts_[unit].name()),
      " has had one, so they may be of one micro-batch or of two. Call begin_backward_pass for "
      "each micro-batch, and keep a unit that is used twice open "
      "around the others. Call `discard` to go on.");
}

}  // namespace shardlib::detail
