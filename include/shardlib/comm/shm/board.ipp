#pragma once

#include <shardlib/comm/shm/board.hpp>

namespace shardlib::detail {

SHARDLIB_BODY void Board::report(Failure const& failure) {
  State expected = State::healthy;
  if (!state_.compare_exchange_strong(expected, State::reporting)) return;
  kind_ = failure.kind;
  length_ = failure.message.copy(message_.data(), message_.size());
  state_.store(State::failed, std::memory_order_release);
}

SHARDLIB_BODY std::optional<Failure> Board::failure() const {
  if (state_.load(std::memory_order_acquire) != State::failed) return std::nullopt;
  return Failure{kind_, {message_.data(), length_}};
}

SHARDLIB_BODY void Board::report_unseen(Failure const& failure) {
  if (state_ == State::healthy) has_unseen_failure_ = true;
  report(failure);
}

}  // namespace shardlib::detail
