#pragma once

#include <shardlib/comm/call.hpp>

#include <array>
#include <cstdio>
#include <utility>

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

  /// To the standard error, once, and only for a timeout.
  SHARDLIB_NOINLINE void print_after(Failure const& failure, int rank) {
    if (failure.kind != ErrorKind::timeout || count_ == 0 || std::exchange(has_printed_, true))
      return;
    std::string text = concat("shardlib: the last calls of rank ", rank, ", the newest last:\n");
    for (std::size_t i = count_ - std::min(count_, calls_.size()); i < count_; ++i) {
      text += concat("  rank ", rank, ": ", calls_[i % calls_.size()], '\n');
    }
    std::fputs(text.c_str(), stderr);
  }

 private:
  std::array<Call, 8> calls_{};
  std::size_t count_ = 0;
  bool has_printed_ = false;
};

}  // namespace shardlib::detail
