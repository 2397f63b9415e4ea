#pragma once

#include <shardlib/comm/arguments.hpp>

namespace shardlib::detail {

SHARDLIB_BODY void require_rank(std::string_view what, int rank, int ranks) {
  if (rank >= 0 && rank < ranks) return;
  throw UsageError(what, " is ", rank, ". Use a rank from 0 to ", ranks - 1, '.');
}

SHARDLIB_BODY void require_apart_or_in_place(std::string_view call, Argument const& whole,
                                             Argument const& part, Index first) {
  if (!overlap(whole, part)) return;
  if (whole.dtype == part.dtype && part.data == whole.part(first, 0).data) return;
  throw UsageError(call,
                   ": the input and the output overlap. Keep them apart, or work in place: "
                   "one dtype, with the shorter starting at element ",
                   first, " of the other.");
}

}  // namespace shardlib::detail
