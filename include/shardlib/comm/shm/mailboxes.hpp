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
            std::size_t chunk_bytes);
  void send(Call const& call, Outgoing message);
  void receive(Call const& call, Incoming message);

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

  /// An empty message is still one letter.
  template <class Visit>
  void for_each_letter(Call const& call, std::size_t bytes, Visit visit) const {
    job_.begin(call);
    std::size_t first = 0;
    do {
      visit(first, std::min(letter_bytes_, bytes - first));
      first += letter_bytes_;
    } while (first < bytes);
  }

  Letter& await(std::size_t peer, std::uint64_t wanted, Call const& call);

  Job& job_;
  std::span<int const> members_;
  std::size_t rank_;
  Ring* rings_;
  std::size_t letter_bytes_;
  std::vector<std::uint64_t> sent_;
  std::vector<std::uint64_t> received_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/mailboxes.ipp>
#endif
