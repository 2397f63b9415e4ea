#pragma once

#include <shardlib/comm/host_channel.hpp>
#include <shardlib/core/shape.hpp>

#include <map>
#include <memory>
#include <span>
#include <vector>

namespace shardlib::detail {

/// A count of the ids that ranks have sent to a table with open ids, with the repeats among ranks.
struct IdsSent {
  Index all = 0;
  /// No block has had more than this.
  Index to_a_block = 0;

  friend IdsSent operator+(IdsSent a, IdsSent b) {
    return {a.all + b.all, a.to_a_block + b.to_a_block};
  }
  friend IdsSent operator-(IdsSent a, IdsSent b) {
    return {a.all - b.all, a.to_a_block - b.to_a_block};
  }
};

/// What a lookup for training has of the open tables: every row that was used then, or later.
struct RowHold {
  /// Lookups are numbered from 1.
  Index lookup;
  /// What all earlier lookups sent to each open table.
  std::vector<IdsSent> sent_before;
  /// Later lookups no longer spare its rows, so it must make sure that it still has them.
  bool has_lapsed = false;
};

/// Knows on the host which lookups' rows must stay, and bounds their number. Only collective calls
/// change its answers, so every rank has the same.
///
/// A lookup holds its rows from `send_ids` until the step that uses its gradients. Nothing says
/// that a lookup will have no backward, so its hold lapses once a later one is over and done with.
class RowHolds {
 public:
  using Hold = std::shared_ptr<RowHold>;

  explicit RowHolds(std::size_t tables) : sent_(tables), awaiting_step_(tables) {}

  /// The number of the last lookup.
  [[nodiscard]] Index clock() const { return clock_; }
  /// The oldest hold on a table, or null.
  [[nodiscard]] RowHold const* oldest(std::size_t table) const;
  /// What that lookup and all later ones have sent to it, which bounds the rows that must stay.
  [[nodiscard]] IdsSent sent_since_oldest(std::size_t table) const;
  [[nodiscard]] std::size_t in_flight() const { return in_flight_.size(); }

  /// Lets the holds lapse that later lookups have overtaken.
  void drop_overtaken();
  /// Collective. Drops the holds of lookups that some rank has destroyed.
  void drop_abandoned(HostChannel const& host);

  /// Numbers a lookup that sends so many ids to each table.
  Hold take(std::span<IdsSent const> sent);
  /// Its lookup has left no gradients.
  void release(Hold const& hold);
  /// Its lookup has left gradients with this table.
  void keep_for_step(Hold const& hold, std::size_t table);
  void end_step();

  /// Forgets all holds, since the tables have other ids.
  void restart(Index clock);

 private:
  Index clock_ = 0;
  std::vector<IdsSent> sent_;
  std::map<Index, Hold> in_flight_;
  /// For each table, the oldest lookup whose gradients it has.
  std::vector<Hold> awaiting_step_;
  /// The newest lookup that is over and done with, and the newest that will be after the step.
  /// @{
  Index newest_done_ = 0;
  Index newest_awaiting_ = 0;
  /// @}
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/open/row_holds.ipp>
#endif
