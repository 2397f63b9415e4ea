#pragma once

#include <shardlib/embedding/open/row_moves.hpp>

#include <algorithm>
#include <numeric>

namespace shardlib::detail {

inline constexpr std::string_view moving_open_rows = "the rows of a table with open ids";

/// Collective. No rank sends or receives much more than `rows_at_once` in a round.
inline void count_rounds(HostChannel const& host, RowMoves& moves, Index rows_at_once) {
  Index most = 0;
  for (auto const* const lists : {&moves.sent, &moves.received}) {
    Index total = 0;
    for (std::vector<Index> const& list : *lists) total += std::ssize(list);
    most = std::max(most, total);
  }
  moves.rounds = std::ranges::max(host.all_gather(moving_open_rows, ceil_div(most, rows_at_once)));
}

inline RowMoves no_moves(HostChannel const& host) {
  std::vector<std::vector<Index>> const lists(static_cast<std::size_t>(host.size()));
  return {lists, lists};
}

SHARDLIB_BODY BoxSurvey survey_boxes(HostChannel const& host, HostIds const& box, Index first_row) {
  auto const add = [](BoxSurvey& total, BoxSurvey const& part) {
    total = {total.checksum ^ part.checksum, total.held + part.held,
             std::max(total.newest_use, part.newest_use)};
  };
  BoxSurvey own;
  for (std::size_t row = 0; row < box.ids.size(); ++row) {
    Index const last_use = box.last_uses[row];
    if (last_use == 0) continue;
    std::uint64_t const place =
        mix(order_key(box.ids[row]), static_cast<std::uint64_t>(first_row) + row);
    add(own, {static_cast<Index>(mix(place, static_cast<std::uint64_t>(last_use))), 1, last_use});
  }
  BoxSurvey all;
  for (BoxSurvey const& part : host.all_gather(moving_open_rows, own)) add(all, part);
  return all;
}

SHARDLIB_BODY Lodging plan_lodging(HostChannel const& host, std::span<MapIndex const> places,
                                   std::span<Index const> last_uses, Index box_rows,
                                   Index rows_at_once) {
  Lodging plan{no_moves(host), no_moves(host)};
  auto const self = static_cast<std::size_t>(host.rank());
  auto const is_free = [&](Index row) { return places[static_cast<std::size_t>(row)] == vacant; };
  std::vector<Index> guests;
  for (Index row = box_rows; row < std::ssize(places); ++row) {
    if (!is_free(row)) guests.push_back(row);
  }
  Index own_room = 0;
  for (Index row = 0; row < box_rows; ++row) {
    own_room += is_free(row) ? 1 : 0;
    if (is_free(row) && last_uses[static_cast<std::size_t>(row)] != 0)
      plan.wipes.received[self].push_back(row);
  }
  plan.wipes.sent[self].assign(plan.wipes.received[self].size(), std::ssize(places));

  // The table holds no more ids than the boxes have rows, so all guests find room.
  std::vector<Index> const waiting = host.all_gather(moving_open_rows, Index{std::ssize(guests)});
  std::vector<Index> room = host.all_gather(moving_open_rows, own_room);
  Index next_free = 0;
  for (std::size_t from = 0, to = 0; from < waiting.size(); ++from) {
    for (std::size_t guest = 0; std::cmp_less(guest, waiting[from]); ++guest, --room[to]) {
      while (room[to] == 0) ++to;
      if (from == self) plan.guests.sent[to].push_back(guests[guest]);
      if (to != self) continue;
      while (!is_free(next_free)) ++next_free;
      plan.guests.received[from].push_back(next_free++);
    }
  }
  count_rounds(host, plan.wipes, rows_at_once);
  count_rounds(host, plan.guests, rows_at_once);
  return plan;
}

/// Collective. Sizes the lists of what this rank receives, and returns their total.
inline Index expect_sent_rows(HostChannel const& host, RowMoves& moves) {
  std::vector<std::size_t> own;
  own.reserve(moves.sent.size());
  for (std::vector<Index> const& list : moves.sent) own.push_back(list.size());
  Index total = 0;
  for (std::size_t peer = 0; auto const& theirs : host.all_gather_lists(moving_open_rows, own)) {
    moves.received[peer].resize(theirs[static_cast<std::size_t>(host.rank())]);
    total += std::ssize(moves.received[peer++]);
  }
  return total;
}

SHARDLIB_BODY Homecoming plan_homecoming(HostChannel const& host, TableLayout const& layout,
                                         std::string_view table, HostIds const& box,
                                         Index usable_rows, Index rows_at_once) {
  constexpr Index latest_use = Index{1} << 62;
  Homecoming plan{no_moves(host), {}};
  auto& [moves, free_rows] = plan;
  Index staying = 0;
  host.together(moving_open_rows, [&] {
    for (Index row = usable_rows - 1; row >= 0; --row) {
      auto const at = static_cast<std::size_t>(row);
      Index const last_use = at < box.ids.size() ? box.last_uses[at] : 0;
      if (last_use < 0 || last_use > latest_use) {
        throw FileError("the table ", quote(table), " was given the last use ", last_use,
                        ". Load it with 0 for a free row, and a number up to 2^62 for any other.");
      }
      if (last_use == 0) {
        free_rows.push_back(static_cast<MapIndex>(row));
        continue;
      }
      int const owner =
          layout.ranks[static_cast<std::size_t>(layout.row_cut().block_of(box.ids[at]))];
      if (owner != host.rank()) moves.sent[static_cast<std::size_t>(owner)].push_back(row);
      staying += owner == host.rank() ? 1 : 0;
    }
  });
  Index const held = staying + expect_sent_rows(host, moves);
  host.together(moving_open_rows, [&] {
    if (held <= layout.most_ids()) return;
    throw FileError("the table ", quote(table), " was given ", held, " ids whose hashes name one ",
                    "block, which holds ", layout.most_ids(),
                    ". Load it into more rows, or on another number of ranks.");
  });
  count_rounds(host, moves, rows_at_once);
  // After any round a block has what lies between its first and its last number of ids, and at most
  // one more for each peer. So it always has a free row.
  for (Index round = 0; round < moves.rounds; ++round) {
    for (std::vector<Index> const& list : moves.sent) {
      Range const part = moves.part(list, round);
      free_rows.insert(free_rows.end(), list.begin() + part.begin, list.begin() + part.end);
    }
    for (std::vector<Index>& list : moves.received) {
      Range const part = moves.part(list, round);
      std::copy_n(free_rows.rbegin(), part.size(), list.begin() + part.begin);
      free_rows.erase(free_rows.end() - part.size(), free_rows.end());
    }
  }
  return plan;
}

SHARDLIB_BODY std::vector<MapIndex> places_by_age(std::string_view table, HostIds const& rows,
                                                  std::span<MapIndex const> free_rows) {
  std::vector<MapIndex> places(rows.ids.size());
  for (MapIndex const row : free_rows) places[static_cast<std::size_t>(row)] = vacant;
  std::vector<std::pair<Age, std::size_t>> held;
  held.reserve(places.size() - free_rows.size());
  for (std::size_t row = 0; row < places.size(); ++row) {
    if (places[row] != vacant)
      held.push_back({{rows.last_uses[row], order_key(rows.ids[row])}, row});
  }
  auto const key_of = [](auto const& each) { return each.first.key; };
  std::ranges::sort(held, {}, key_of);
  if (auto const twin = std::ranges::adjacent_find(held, {}, key_of); twin != held.end()) {
    throw FileError("the table ", quote(table), " was given the id ", rows.ids[twin->second],
                    " twice. Load it with each id in one row.");
  }
  std::sort(held.begin(), held.end(),
            [](auto const& a, auto const& b) { return a.first < b.first; });
  for (MapIndex next = 0; auto const& [age, row] : held) places[row] = next++;
  return places;
}

}  // namespace shardlib::detail
