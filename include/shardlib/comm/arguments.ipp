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

SHARDLIB_BODY PairedCalls paired_calls(Argument const& out, std::optional<int> to,
                                       Argument const& in, std::optional<int> from, int rank,
                                       int ranks) {
  if (to) require_rank("the rank that exchange sends to", *to, ranks);
  if (from) require_rank("the rank that exchange receives from", *from, ranks);
  if (overlap(out, in))
    throw UsageError("exchange: what is sent and what is received overlap. Keep them apart.");
  if ((to == rank || from == rank) &&
      (to != from || out.count != in.count || out.dtype != in.dtype)) {
    throw UsageError("an exchange with this rank itself must receive just what it sends. Give it ",
                     "this rank as both peers, and arrays of one count and dtype.");
  }
  auto const half = [](Operation operation, Argument const& data, std::optional<int> peer) {
    return Call{.operation = operation,
                .dtype = data.dtype,
                .peer = peer.value_or(PairedCalls::nobody),
                .count = data.count};
  };
  return {half(Operation::send, out, to), half(Operation::receive, in, from)};
}

}  // namespace shardlib::detail
