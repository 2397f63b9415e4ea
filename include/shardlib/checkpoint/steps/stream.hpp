#pragma once

#include <shardlib/checkpoint/format/windows.hpp>
#include <shardlib/comm/any_group.hpp>
#include <shardlib/tensor/piece.hpp>

#include <span>
#include <vector>

// Note [Streaming]
// Each file of whole tensors has one writer. Ranks exchange their layouts once, and from then on
// each can tell what every writer needs next. In a round, all writers get one window by a single
// transfer, and then write at the same time. A rank waits only for those that it sends to or
// receives from, so the number of rounds depends on the bytes, and not on the ranks.
//
// All ranks meet after every few rounds. That is where a writer's error reaches the others, and it
// keeps a rank with nothing to send within its deadline. Until then, a writer that has failed goes
// on receiving.

namespace shardlib::detail {

/// Collective. Brings whole tensors to their files' writers, which are spread evenly over the ranks
/// from rank 0. On a writer it calls `write` with each window and its values. If that throws, every
/// rank does. See Note [Streaming].
/// @pre There is a file, and the primary pieces hold each element once.
void stream_to_writers(AnyGroup const& group, std::vector<HeldTensor> tensors,
                       std::span<StreamedFile const> files, std::size_t staging_bytes,
                       Callback<void(Window const&, std::byte const*)> write);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/stream.ipp>
#endif
