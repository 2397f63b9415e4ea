#pragma once

#include <shardlib/checkpoint/views.hpp>

namespace shardlib {

namespace detail {

SHARDLIB_BODY State viewed(State state, ViewChoice const& view) {
  for (StatePart& part : parts_of(state)) part.view = part.view.value_or(view);
  return state;
}

}  // namespace detail

SHARDLIB_BODY FullScope::~FullScope() {
  for (auto const& [view, before] : earlier_) *view = before;
}

}  // namespace shardlib
