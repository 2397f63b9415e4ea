#pragma once

#include <shardlib/comm/shm/job.hpp>
#include <shardlib/comm/transport.hpp>

#include <algorithm>
#include <array>
#include <atomic>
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

  /// Posts and takes letters as each becomes possible, so that neither message holds the other up.
  void exchange(PairedCalls const& calls, PeerMemory::Window pack, PeerMemory::Window unpack) {
    job_.begin(calls.named());
    Progress out{calls.send};
    Progress in{calls.receive};
    Counter& bell = rings_[rank_].bell;
    auto const is_absent = [&](int other) {
      return (out.is_open && other == members_[next_to_post().reader] && !can_post()) ||
             (in.is_open && other == members_[in.peer()] && next_from(in.peer()) == nullptr);
    };
    while (out.is_open || in.is_open) {
      std::uint32_t const rung = bell.value();
      bool const has_posted = out.is_open && try_post(out, pack);
      bool const has_taken = in.is_open && try_take(in, unpack);
      if (!has_posted && !has_taken) job_.wait(bell, rung + 1, {calls.named(), is_absent});
    }
  }

 private:
  static constexpr std::uint32_t ring_length = 4;

  struct alignas(line_bytes) Letter {
    std::atomic<std::uint64_t> address;
    std::atomic<bool> is_unread;
    std::size_t reader;
    Call call;
    alignas(line_bytes) std::byte data[64 << 10];
  };

  struct Ring {
    /// Peers raise it when they post a letter to this rank, or take one of its own.
    Counter bell;
    std::array<Letter, ring_length> letters;
  };

  /// How far a message has come. An empty one still has a letter, by which its ends compare calls.
  struct Progress {
    Call const& call;
    bool is_open = call.peer != PairedCalls::nobody;
    std::size_t bytes_left = bytes_of(call.count, call.dtype);

    [[nodiscard]] std::size_t peer() const { return static_cast<std::size_t>(call.peer); }
  };

  static std::uint64_t address(std::size_t reader, std::uint64_t number) {
    return number * Board::max_ranks + reader;
  }

  [[nodiscard]] Letter& next_to_post() const {
    return rings_[rank_].letters[posted_ % ring_length];
  }
  [[nodiscard]] bool can_post() const {
    return !next_to_post().is_unread.load(std::memory_order_acquire);
  }

  /// The peer's next letter to this rank, or null if that is not posted yet.
  [[nodiscard]] Letter* next_from(std::size_t peer) const {
    std::uint64_t const wanted = address(rank_, received_[peer] + 1);
    for (Letter& letter : rings_[peer].letters) {
      if (letter.address.load(std::memory_order_acquire) == wanted) return &letter;
    }
    return nullptr;
  }

  void pass(Progress& message, Letter& letter, PeerMemory::Window visit) const {
    std::size_t const bytes = std::min(letter_bytes_, message.bytes_left);
    if (bytes > 0) visit(letter.data, bytes);
    message.bytes_left -= bytes;
    message.is_open = message.bytes_left > 0;
  }

  bool try_post(Progress& message, PeerMemory::Window pack) {
    if (!can_post()) return false;
    Letter& letter = next_to_post();
    pass(message, letter, pack);
    letter.call = message.call;
    letter.reader = message.peer();
    letter.is_unread.store(true, std::memory_order_relaxed);
    letter.address.store(address(letter.reader, ++sent_[letter.reader]), std::memory_order_release);
    ++posted_;
    rings_[letter.reader].bell.add_one();
    return true;
  }

  bool try_take(Progress& message, PeerMemory::Window unpack) {
    Letter* const letter = next_from(message.peer());
    if (letter == nullptr) return false;
    Call const& call = message.call;
    if (letter->call.count != call.count || letter->call.dtype != call.dtype) {
      job_.fail(
          {ErrorKind::mismatch, concat("ranks disagree: rank ", members_[message.peer()],
                                       " called ", letter->call, ", but rank ", members_[rank_],
                                       " called ", call, ". Give both the same count and dtype.")});
    }
    pass(message, *letter, unpack);
    ++received_[message.peer()];
    letter->is_unread.store(false, std::memory_order_release);
    rings_[message.peer()].bell.add_one();
    return true;
  }

  Job& job_;
  std::span<int const> members_;
  std::size_t rank_;
  Ring* rings_;
  std::size_t letter_bytes_;
  std::uint32_t posted_ = 0;
  std::vector<std::uint64_t> sent_;
  std::vector<std::uint64_t> received_;
};

}  // namespace shardlib::detail
