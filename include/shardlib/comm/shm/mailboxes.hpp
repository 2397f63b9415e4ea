#pragma once

#include <shardlib/comm/shm/job.hpp>
#include <shardlib/comm/transport.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <span>
#include <vector>

namespace shardlib::detail {

/// Send and receive over shared memory. Each rank posts letters of bounded size in a ring of its
/// own, and a receiver takes those addressed to it in order.
class Mailboxes {
 public:
  static std::size_t rank_bytes() { return sizeof(Ring); }

  /// `members` are ranks of the job. `memory` holds `rank_bytes` zeroed bytes for each.
  Mailboxes(Job& job, std::span<int const> members, int rank, std::byte* memory,
            std::size_t chunk_bytes)
      : job_{job},
        members_{members},
        rank_{static_cast<std::size_t>(rank)},
        rings_{reinterpret_cast<Ring*>(memory)},
        letter_bytes_{std::min(chunk_bytes, sizeof(Letter::data))},
        sent_(members.size()),
        received_(members.size()) {}
  void send(Call const& call, Outgoing message) {
    auto const peer = static_cast<std::size_t>(call.peer);
    Ring& ring = rings_[rank_];
    for_each_letter(call, message.bytes, [&](std::size_t first, std::size_t bytes) {
      std::uint32_t const number = ring.posted.value();
      Letter& letter = ring.letters[number % ring_length];
      job_.wait_for(members_[letter.reader], letter.taken, letter.uses, call);
      letter.call = call;
      letter.reader = peer;
      ++letter.uses;
      if (bytes > 0)
        std::memcpy(letter.data, static_cast<char const*>(message.data) + first, bytes);
      letter.address.store(address(peer, ++sent_[peer]), std::memory_order_release);
      ring.posted.raise_to(number + 1);
    });
  }

  void receive(Call const& call, Incoming message) {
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

 private:
  static constexpr std::uint32_t ring_length = 4;

  struct alignas(line_bytes) Letter {
    std::atomic<std::uint64_t> address;
    std::size_t reader;
    /// The letter is free when it has been taken as often as it has been used.
    std::uint32_t uses;
    Counter taken;
    Call call;
    alignas(line_bytes) std::byte data[32 << 10];
  };

  struct Ring {
    Counter posted;
    std::array<Letter, ring_length> letters;
  };

  static std::uint64_t address(std::size_t reader, std::uint64_t number) {
    return number * Board::max_ranks + reader;
  }

  /// Calls `visit(first byte, bytes)` for each letter of a message. An empty one still has one.
  template <class Visit>
  void for_each_letter(Call const& call, std::size_t bytes, Visit visit) const {
    job_.begin(call);
    std::size_t first = 0;
    do {
      visit(first, std::min(letter_bytes_, bytes - first));
      first += letter_bytes_;
    } while (first < bytes);
  }

  Letter& await(std::size_t peer, std::uint64_t wanted, Call const& call) {
    Ring& ring = rings_[peer];
    while (true) {
      std::uint32_t const posted = ring.posted.value();
      for (Letter& letter : ring.letters) {
        if (letter.address.load(std::memory_order_acquire) == wanted) return letter;
      }
      job_.wait_for(members_[peer], ring.posted, posted + 1, call);
    }
  }

  Job& job_;
  std::span<int const> members_;
  std::size_t rank_;
  Ring* rings_;
  std::size_t letter_bytes_;
  std::vector<std::uint64_t> sent_;
  std::vector<std::uint64_t> received_;
};

}  // namespace shardlib::detail
