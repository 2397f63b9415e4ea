#pragma once

#include <shardlib/comm/call.hpp>

#include <array>

namespace shardlib::detail {

/// A rank's last few calls, over all its groups. After a timeout every rank prints its own, and
/// reading them side by side shows where one went another way.
class CallHistory {
 public:
  /// The steps of one call are noted once.
  void note(Call const& call) {
    if (count_ == 0 || call != calls_[(count_ - 1) % calls_.size()])
      calls_[count_++ % calls_.size()] = call;
  }

  /// Prints the last calls to the standard error, once, and only after a timeout.
  void print_after(Failure const& failure, int rank);

 private:
  std::array<Call, 8> calls_{};
  std::size_t count_ = 0;
  bool has_printed_ = false;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/call_history.ipp>
#endif
