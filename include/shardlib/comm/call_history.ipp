#pragma once

#include <shardlib/comm/call_history.hpp>

#include <algorithm>
#include <cstdio>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY SHARDLIB_NOINLINE void CallHistory::print_after(Failure const& failure, int rank) {
  if (failure.kind != ErrorKind::timeout || count_ == 0 || std::exchange(has_printed_, true))
    return;
  std::string text = concat("shardlib: the last calls of rank ", rank, ", the newest last:\n");
  for (std::size_t i = count_ - std::min(count_, calls_.size()); i < count_; ++i) {
    text += concat("  rank ", rank, ": ", calls_[i % calls_.size()], '\n');
  }
  std::fputs(text.c_str(), stderr);
}

}  // namespace shardlib::detail
