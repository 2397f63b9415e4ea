#pragma once

#include <shardlib/comm/group.hpp>

// Collectives for the library's own callers, who have checked their arguments.

namespace shardlib::detail {

/// Collective. Lets each rank work in the others' arrays, as `PeerMemory::visit_in_place` does, and
/// returns false if the ranks cannot. They must agree on the label and the dtype.
template <class Place>
bool visit_in_place(Group<Place> const& group, std::string_view label, Argument const& own,
                    PeerMemory::Visitor visit) {
  PeerMemory* const peers = state_of(group).transport->peer_memory();
  if (peers == nullptr) return false;
  auto const span = group.trace(Activity::communication, "all_to_all", {}, group.stream());
  return peers->visit_in_place({.operation = Operation::uneven_all_to_all,
                                .dtype = own.dtype,
                                .label = Call::make_label(label)},
                               own, visit);
}

/// Collective. An all-to-all of pieces that lie anywhere: `pieces(peer, sent, received)` sets them.
template <class Place>
void all_to_all_pieces(Group<Place> const& group, DType dtype,
                       Callback<void(int, Outgoing&, Incoming&)> pieces, StreamRef<Place> stream) {
  GroupState<Place>& state = state_of(group);
  for (int peer = 0; peer < group.size(); ++peer)
    pieces(peer, state.sends[peer], state.receives[peer]);
  auto const span = group.trace(Activity::communication, "all_to_all", {}, stream);
  state.transport->all_to_all({.operation = Operation::uneven_all_to_all, .dtype = dtype},
                              state.sends, state.receives, stream.native());
}

/// Collective. Throws on every rank unless all give the same label. It allocates nothing, and the
/// host waits.
template <class Place>
void require_same_label(Group<Place> const& group, std::string_view label) {
  state_of(group).transport->host_broadcast(host_call(label), {});
}

}  // namespace shardlib::detail
