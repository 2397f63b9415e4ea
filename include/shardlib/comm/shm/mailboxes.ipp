#pragma once

#include <shardlib/comm/shm/mailboxes.hpp>

#include <cstring>

namespace shardlib::detail {

SHARDLIB_BODY Mailboxes::Mailboxes(Job& job, std::span<int const> members, int rank,
                                   std::byte* memory, std::size_t chunk_bytes)
    : job_{job},
      members_{members},
      rank_{static_cast<std::size_t>(rank)},
      rings_{reinterpret_cast<Ring*>(memory)},
      letter_bytes_{std::min(chunk_bytes, sizeof(Letter::data))},
      sent_(members.size()),
      received_(members.size()) {}

SHARDLIB_BODY void Mailboxes::send(Call const& call, Outgoing message) {
  auto const peer = static_cast<std::size_t>(call.peer);
  Ring& ring = rings_[rank_];
  for_each_letter(call, message.bytes, [&](std::size_t first, std::size_t bytes) {
    std::uint32_t const number = ring.posted.value();
    Letter& letter = ring.letters[number % ring_length];
    job_.wait_for(members_[letter.reader], letter.taken, letter.uses, call);
    letter.call = call;
    letter.reader = peer;
    ++letter.uses;
    if (bytes > 0) std::memcpy(letter.data, static_cast<char const*>(message.data) + first, bytes);
    letter.address.store(address(peer, ++sent_[peer]), std::memory_order_release);
    ring.posted.raise_to(number + 1);
  });
}

SHARDLIB_BODY void Mailboxes::receive(Call const& call, Incoming message) {
  auto const peer = static_cast<std::size_t>(call.peer);
  for_each_letter(call, message.bytes, [&](std::size_t first, std::size_t bytes) {
    Letter& letter = await(peer, address(rank_, ++received_[peer]), call);
    if (letter.call.count != call.count || letter.call.dtype != call.dtype) {
      job_.fail(
          {ErrorKind::mismatch,
           concat("ranks disagree: rank ", members_[peer], " called ", letter.call, ", but rank ",
                  members_[rank_], " called ", call, ". Give both the same count and dtype.")});
    }
    if (bytes > 0) std::memcpy(static_cast<char*>(message.data) + first, letter.data, bytes);
    letter.taken.raise_to(letter.uses);
  });
}

SHARDLIB_BODY Mailboxes::Letter& Mailboxes::await(std::size_t peer, std::uint64_t wanted,
                                                  Call const& call) {
  Ring& ring = rings_[peer];
  while (true) {
    std::uint32_t const posted = ring.posted.value();
    for (Letter& letter : ring.letters) {
      if (letter.address.load(std::memory_order_acquire) == wanted) return letter;
    }
    job_.wait_for(members_[peer], ring.posted, posted + 1, call);
  }
}

}  // namespace shardlib::detail
