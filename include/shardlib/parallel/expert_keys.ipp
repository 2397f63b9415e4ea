#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/parallel/expert_keys.hpp>
#include <shardlib/tensor/mesh_layout.hpp>

namespace shardlib::detail {

SHARDLIB_BODY std::vector<std::int32_t> ExpertKeys::table() const {
  std::vector<std::int32_t> keys;
  for (int rank = 0; rank < ranks; ++rank) {
    Index const held = even_share(experts, rank, static_cast<int>(ranks)).size();
    for (Index turn = 0; turn < held; ++turn)
      keys.push_back(static_cast<std::int32_t>(of(turn, rank)));
  }
  return keys;
}

SHARDLIB_BODY void ExpertKeys::require_held(int rank, Index turn, int source) const {
  require_rank("the source of an expert's rows", source, static_cast<int>(ranks));
  Index const held = even_share(experts, rank, static_cast<int>(ranks)).size();
  if (turn >= 0 && turn < held) return;
  throw UsageError("a routing was asked for the rows of expert ", turn, ", but this rank has ",
                   held, " experts. Count its own from 0.");
}

SHARDLIB_BODY bool KeyCounts::has_bad_ids() const {
  for (Index rank = 0; rank < keys.ranks; ++rank) {
    if (at(rank, keys.count()) > 0) return true;
  }
  return false;
}

SHARDLIB_BODY Index KeyCounts::sent_by(Index rank) const {
  Index total = 0;
  for (Index key = 0; key < keys.count(); ++key) total += at(rank, key);
  return total;
}

SHARDLIB_BODY Index KeyCounts::sent_to(Index rank) const {
  Index total = 0;
  for (Index source = 0; source < keys.ranks; ++source) {
    for (Index turn = 0; turn < keys.turns; ++turn) total += at(source, keys.of(turn, rank));
  }
  return total;
}

SHARDLIB_BODY void KeyCounts::require_capacity(Index capacity) const {
  Index busiest = 0;
  Index most = 0;
  Index all = 0;
  for (Index rank = 0; rank < keys.ranks; ++rank) {
    Index const rows = sent_to(rank);
    all += rows;
    if (rows <= most) continue;
    busiest = rank;
    most = rows;
  }
  if (most <= capacity) return;
  throw ShapeError("a routing sends ", most, " of its ", all, " rows to the experts of rank ",
                   busiest, " of their group, but the capacity is ", capacity,
                   ". No token is dropped, so raise the capacity to at least ", most,
                   ", or route fewer tokens at once.");
}

SHARDLIB_BODY RowRuns::RowRuns(ExpertKeys const& all_keys)
    : keys{all_keys}, sent(static_cast<std::size_t>(keys.count())), arrived(sent.size()) {}

SHARDLIB_BODY void RowRuns::assign(KeyCounts const& counts, int rank, Index alignment) {
  choices = 0;
  rows = 0;
  for (Index turn = 0; turn < keys.turns; ++turn) {
    for (Index peer = 0; peer < keys.ranks; ++peer) {
      Index const key = keys.of(turn, peer);
      sent[key] = {choices, choices + counts.at(rank, key)};
      choices = sent[key].end;
      arrived[key] = {rows, rows + counts.at(peer, keys.of(turn, rank))};
      rows = round_up(arrived[key].end, alignment);
    }
  }
}

}  // namespace shardlib::detail
