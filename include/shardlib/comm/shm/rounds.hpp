#pragma once

#include <shardlib/comm/shm/job.hpp>
#include <shardlib/comm/shm/regions.hpp>

#include <algorithm>
#include <span>
#include <vector>

// Note [Rounds]
// Every collective is made of rounds. In a round each rank fills one of its two slots, raises its
// counter, waits for everyone's, and reads. The slots alternate, and a rank that enters round n + 1
// has finished reading round n, so a slot is always free by the time it is filled again.
//
// A piece in the group's own memory is read where it lies, and a last round tells its owner that
// everyone is done. Any other piece is copied through the slots, a window a round.

namespace shardlib::detail {

class Rounds {
 public:
  /// The shared bytes that each rank needs.
  static std::size_t rank_bytes(std::size_t ranks, std::size_t chunk_bytes) {
    return line_bytes + 2 * slot_bytes(ranks, chunk_bytes);
  }

  /// `members` are ranks of the job. `memory` holds `rank_bytes` zeroed bytes for each.
  Rounds(Job& job, std::span<int const> members, int rank, std::byte* memory,
         std::size_t chunk_bytes, Regions const& regions);

  /// A round that only compares calls.
  void meet(Call const& call);

  /// Enters a call that has no round. The next call that has one compares it, or else `close` does.
  void imply(Call const& call);
  /// Compares the last implied calls. It need not wait, since the last rank to close sees them all.
  void close();

  /// Offers `pieces[r]` to rank r, or a single piece to all. Calls `check(rank, bytes)` for each
  /// piece offered to this rank, then `read(first byte, addresses, lengths)` for each window.
  template <class Check, class Read>
  void exchange(Call const& call, std::span<Outgoing const> pieces, bool may_expose, Check check,
                Read read) {
    std::size_t const window = chunk_bytes_ * (pieces.size() == 1 ? ranks() : 1);
    begin(call);
    bool const exposes = announce(pieces, may_expose);
    if (!exposes) stage(pieces, 0, window);
    finish_first_round(call);

    std::size_t longest_staged = 0;
    bool any_exposes = false;
    for (std::size_t peer = 0; peer < ranks(); ++peer) {
      longest_staged = std::max(longest_staged, header(peer).longest_staged);
      any_exposes |= header(peer).exposes;
      arriving_[peer] = entries(peer)[pieces.size() == 1 ? 0 : rank_];
      check(peer, arriving_[peer].bytes);
    }
    for (std::size_t first = 0;; first += window) {
      bool const is_last = first + window >= longest_staged;
      find_window(pieces[pieces.size() == 1 ? 0 : rank_], first, is_last ? everything : window);
      read(first, std::span<void const* const>{window_data_},
           std::span<std::size_t const>{window_bytes_});
      if (is_last) break;
      ++round_;
      if (!exposes) stage(pieces, first + window, window);
      finish_round(call);
    }
    if (any_exposes) {
      ++round_;
      finish_round(call);
    }
  }

 private:
  /// Up to this size, copying a piece costs less than the round that acknowledges it
  /// (`bench/run collectives`).
  static constexpr std::size_t always_staged_bytes = 1024;
  static constexpr std::size_t everything = ~std::size_t{0};

  struct Header {
    Call call;
    std::uint64_t implied;
    std::size_t longest_staged;
    bool exposes;
  };

  /// One for each piece, after the header. Region zero is the slot's staging area.
  struct Entry {
    Regions::Location location;
    std::size_t bytes;
  };

  static std::size_t staging_offset(std::size_t ranks) {
    return round_up(sizeof(Header) + ranks * sizeof(Entry), line_bytes);
  }
  static std::size_t slot_bytes(std::size_t ranks, std::size_t chunk_bytes) {
    return staging_offset(ranks) + round_up(ranks * chunk_bytes, line_bytes);
  }

  [[nodiscard]] std::size_t ranks() const { return members_.size(); }
  [[nodiscard]] std::byte* area(std::size_t rank) const {
    return memory_ + rank * (line_bytes + 2 * slot_bytes_);
  }
  [[nodiscard]] Counter& counter(std::size_t rank) const {
    return *reinterpret_cast<Counter*>(area(rank));
  }
  /// Zero until the rank has closed, and then the hash of its implied calls, made odd.
  [[nodiscard]] std::atomic<std::uint64_t>& last_word(std::size_t rank) const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(area(rank) + sizeof(Counter));
  }
  [[nodiscard]] std::byte* slot(std::size_t rank) const {
    return area(rank) + line_bytes + (round_ % 2) * slot_bytes_;
  }
  [[nodiscard]] Header& header(std::size_t rank) const {
    return *reinterpret_cast<Header*>(slot(rank));
  }
  [[nodiscard]] Entry* entries(std::size_t rank) const {
    return reinterpret_cast<Entry*>(slot(rank) + sizeof(Header));
  }
  [[nodiscard]] std::byte* staging(std::size_t rank) const {
    return slot(rank) + staging_offset(ranks());
  }

  /// Whether a peer reads this piece. A rank reads its own where it lies.
  [[nodiscard]] bool travels(std::span<Outgoing const> pieces, std::size_t i) const {
    return pieces[i].bytes > 0 && ranks() > 1 && (pieces.size() == 1 || i != rank_);
  }

  void begin(Call const& call);

  /// Says where the pieces are, and returns whether peers will read them in place.
  bool announce(std::span<Outgoing const> pieces, bool may_expose);
  void stage(std::span<Outgoing const> pieces, std::size_t first, std::size_t window);
  void find_window(Outgoing own, std::size_t first, std::size_t window);
  void finish_round(Call const& call);
  void finish_first_round(Call const& call);
  [[nodiscard]] Failure implied_calls_differ(std::size_t one, std::size_t other) const;

  Job& job_;
  std::span<int const> members_;
  std::size_t rank_;
  std::byte* memory_;
  std::size_t chunk_bytes_;
  std::size_t slot_bytes_;
  Regions const& regions_;
  std::uint32_t round_ = 0;
  std::uint64_t calls_ = 0;
  std::uint64_t implied_ = 0;
  Call last_implied_ = host_call("none");
  std::vector<Entry> arriving_;
  std::vector<void const*> window_data_;
  std::vector<std::size_t> window_bytes_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/rounds.ipp>
#endif
