#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/embedding/open/id_map.hpp>
#include <shardlib/embedding/table_layout.hpp>

#include <span>
#include <string_view>
#include <vector>

// Note [The saved form]
// A checkpoint sees an open table as `rows` rows, cut into the boxes of any other table, with an id
// and a last use for each. A last use of 0 marks a free row. A block's box is the start of its
// memory, so only the ids in its spare rows are out of sight. Before an access they are copied to
// free rows of the boxes, on any ranks, as guests. No row that is in use moves, so nothing that
// follows can tell.
//
// After a write the boxes are the truth. If they have the same ids, the guests are copied back.
// Otherwise every row goes to the rank that its id names, and the maps are built from the ids. That
// waits for the next lookup, so that an optimizer may be loaded in the meantime.

namespace shardlib::detail {

/// A copy on the host of part of a map, row by row.
struct HostIds {
  std::vector<Index> ids;
  std::vector<Index> last_uses;
};

/// What the boxes of all ranks hold.
struct BoxSurvey {
  /// Of each id with its row and its last use.
  Index checksum = 0;
  Index held = 0;
  Index newest_use = 0;
};

/// Rows that ranks copy to each other. The k-th that one sends a peer is the k-th that it receives.
struct RowMoves {
  /// For each peer, this rank's rows.
  /// @{
  std::vector<std::vector<Index>> sent;
  std::vector<std::vector<Index>> received;
  /// @}
  /// A round takes the same share of every list, and reads all its rows before it writes any.
  Index rounds = 0;

  [[nodiscard]] Range part(std::vector<Index> const& list, Index round) const {
    return {std::ssize(list) * round / rounds, std::ssize(list) * (round + 1) / rounds};
  }
};

/// Collective. `box` has this rank's rows, which start at `first_row` of the table.
BoxSurvey survey_boxes(HostChannel const& host, HostIds const& box, Index first_row);

/// The two sets of moves that complete the boxes.
struct Lodging {
  /// From the row that stays zero, to the free rows that still show an id.
  RowMoves wipes;
  RowMoves guests;
};

/// Collective. `places` and `last_uses` are the map's, for its usable rows.
Lodging plan_lodging(HostChannel const& host, std::span<MapIndex const> places,
                     std::span<Index const> last_uses, Index box_rows, Index rows_at_once);

/// The moves that take the rows of the boxes to their owners, and the rows that are then free.
struct Homecoming {
  RowMoves moves;
  std::vector<MapIndex> free_rows;
};

/// Collective.
/// @throws FileError on every rank if a last use is out of range, or a block would overflow.
Homecoming plan_homecoming(HostChannel const& host, TableLayout const& layout,
                           std::string_view table, HostIds const& box, Index usable_rows,
                           Index rows_at_once);

/// The place in the queue of each usable row.
/// @throws FileError if two rows have one id.
std::vector<MapIndex> places_by_age(std::string_view table, HostIds const& rows,
                                    std::span<MapIndex const> free_rows);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/open/row_moves.ipp>
#endif
