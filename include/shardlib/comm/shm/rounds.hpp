#pragma once

#include <shardlib/comm/shm/job.hpp>
#include <shardlib/comm/shm/regions.hpp>

#include <algorithm>
#include <cstring>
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
         std::size_t chunk_bytes, Regions const& regions)
      : job_{job},
        members_{members},
        rank_{static_cast<std::size_t>(rank)},
        memory_{memory},
        chunk_bytes_{chunk_bytes},
        slot_bytes_{slot_bytes(members.size(), chunk_bytes)},
        regions_{regions},
        arriving_(members.size()),
        window_data_(members.size()),
        window_bytes_(members.size()) {}

  /// A round that only compares calls.
  void meet(Call const& call) {
    begin(call);
    finish_first_round(call);
  }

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

  void begin(Call const& call) {
    job_.begin(call);
    ++calls_;
    ++round_;
    header(rank_).call = call;
  }

  /// Says where the pieces are, and returns whether peers will read them in place.
  bool announce(std::span<Outgoing const> pieces, bool may_expose) {
    std::size_t longest = 0;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      if (travels(pieces, i)) longest = std::max(longest, pieces[i].bytes);
    }
    bool exposes = may_expose && longest > always_staged_bytes;
    for (std::size_t i = 0; exposes && i < pieces.size(); ++i) {
      auto const location = travels(pieces, i) ? regions_.locate(pieces[i]) : Regions::Location{};
      exposes = location.has_value();
      entries(rank_)[i] = {location.value_or(Regions::Location{}), pieces[i].bytes};
    }
    for (std::size_t i = 0; !exposes && i < pieces.size(); ++i) {
      entries(rank_)[i] = {{0, i * chunk_bytes_}, pieces[i].bytes};
    }
    header(rank_).longest_staged = exposes ? 0 : longest;
    header(rank_).exposes = exposes;
    return exposes;
  }

  void stage(std::span<Outgoing const> pieces, std::size_t first, std::size_t window) {
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      if (!travels(pieces, i) || first >= pieces[i].bytes) continue;
      std::memcpy(staging(rank_) + i * chunk_bytes_,
                  static_cast<std::byte const*>(pieces[i].data) + first,
                  std::min(window, pieces[i].bytes - first));
    }
  }

  void find_window(Outgoing own, std::size_t first, std::size_t window) {
    for (std::size_t peer = 0; peer < ranks(); ++peer) {
      auto const [location, bytes] = arriving_[peer];
      std::size_t const offset = std::min(first, bytes);
      window_bytes_[peer] = std::min(window, bytes - offset);
      window_data_[peer] = peer == rank_          ? static_cast<std::byte const*>(own.data) + offset
                           : location.region == 0 ? staging(peer) + location.offset
                                                  : regions_.address(location) + offset;
    }
  }

  void finish_round(Call const& call) {
    counter(rank_).raise_to(round_);
    auto const is_absent = [&](int job_rank) {
      auto const peer =
          static_cast<std::size_t>(std::ranges::find(members_, job_rank) - members_.begin());
      return peer < ranks() && !counter(peer).has_reached(round_);
    };
    for (std::size_t peer = 0; peer < ranks(); ++peer) {
      if (peer != rank_) job_.wait(counter(peer), round_, {call, is_absent});
    }
  }

  void finish_first_round(Call const& call) {
    finish_round(call);
    for (std::size_t peer = 1; peer < ranks(); ++peer) {
      if (header(peer).call == header(0).call) continue;
      job_.fail(
          calls_differ(calls_, members_[0], header(0).call, members_[peer], header(peer).call));
    }
  }

  Job& job_;
  std::span<int const> members_;
  std::size_t rank_;
  std::byte* memory_;
  std::size_t chunk_bytes_;
  std::size_t slot_bytes_;
  Regions const& regions_;
  std::uint32_t round_ = 0;
  std::uint64_t calls_ = 0;
  std::vector<Entry> arriving_;
  std::vector<void const*> window_data_;
  std::vector<std::size_t> window_bytes_;
};

}  // namespace shardlib::detail
