#pragma once

#include <shardlib/comm/shm/rounds.hpp>
#include <shardlib/core/hash.hpp>

#include <cstring>

namespace shardlib::detail {

SHARDLIB_BODY Rounds::Rounds(Job& job, std::span<int const> members, int rank, std::byte* memory,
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

SHARDLIB_BODY void Rounds::meet(Call const& call) {
  begin(call);
  finish_first_round(call);
}

SHARDLIB_BODY void Rounds::imply(Call const& call) {
  job_.begin(call);
  implied_ = mix(implied_, hash_of(call));
  last_implied_ = call;
}

SHARDLIB_BODY void Rounds::close() {
  last_word(rank_) = implied_ | 1U;
  for (std::size_t peer = 0; peer < ranks(); ++peer) {
    std::uint64_t const theirs = last_word(peer);
    if (theirs != 0 && theirs != last_word(rank_))
      job_.board().report_unseen(implied_calls_differ(peer, rank_));
  }
}

SHARDLIB_BODY void Rounds::begin(Call const& call) {
  job_.begin(call);
  ++calls_;
  ++round_;
  header(rank_).call = call;
  header(rank_).implied = implied_;
}

SHARDLIB_BODY bool Rounds::announce(std::span<Outgoing const> pieces, bool may_expose) {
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

SHARDLIB_BODY void Rounds::stage(std::span<Outgoing const> pieces, std::size_t first,
                                 std::size_t window) {
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (!travels(pieces, i) || first >= pieces[i].bytes) continue;
    std::memcpy(staging(rank_) + i * chunk_bytes_,
                static_cast<std::byte const*>(pieces[i].data) + first,
                std::min(window, pieces[i].bytes - first));
  }
}

SHARDLIB_BODY void Rounds::find_window(Outgoing own, std::size_t first, std::size_t window) {
  for (std::size_t peer = 0; peer < ranks(); ++peer) {
    auto const [location, bytes] = arriving_[peer];
    std::size_t const offset = std::min(first, bytes);
    window_bytes_[peer] = std::min(window, bytes - offset);
    window_data_[peer] = peer == rank_          ? static_cast<std::byte const*>(own.data) + offset
                         : location.region == 0 ? staging(peer) + location.offset
                                                : regions_.address(location) + offset;
  }
}

SHARDLIB_BODY void Rounds::finish_round(Call const& call) {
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

SHARDLIB_BODY void Rounds::finish_first_round(Call const& call) {
  finish_round(call);
  for (std::size_t peer = 1; peer < ranks(); ++peer) {
    if (header(peer).call == header(0).call) {
      if (header(peer).implied != header(0).implied) job_.fail(implied_calls_differ(0, peer));
      continue;
    }
    job_.fail(calls_differ(calls_, members_[0], header(0).call, members_[peer], header(peer).call));
  }
}

SHARDLIB_BODY Failure Rounds::implied_calls_differ(std::size_t one, std::size_t other) const {
  return {
      ErrorKind::mismatch,
      concat("ranks disagree after call ", calls_, " of their group: ranks ", members_[one],
             " and ", members_[other],
             " have gathered different units, laid an activation out differently, or ended a step "
             "differently. The last such call of rank ",
             members_[rank_], " was ", last_implied_,
             ". Every rank must give the same layouts, and must run each pass or `idle` for it, "
             "except inside `keep_gathered`.")};
}

}  // namespace shardlib::detail
