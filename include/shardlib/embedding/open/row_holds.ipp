#pragma once

#include <shardlib/embedding/open/row_holds.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY RowHold const* RowHolds::oldest(std::size_t table) const {
  RowHold const* const awaiting = awaiting_step_[table].get();
  if (in_flight_.empty() || (awaiting != nullptr && awaiting->lookup < in_flight_.begin()->first))
    return awaiting;
  return in_flight_.begin()->second.get();
}

SHARDLIB_BODY IdsSent RowHolds::sent_since_oldest(std::size_t table) const {
  RowHold const* const hold = oldest(table);
  return hold == nullptr ? IdsSent{} : sent_[table] - hold->sent_before[table];
}

SHARDLIB_BODY void RowHolds::drop_overtaken() {
  while (!in_flight_.empty() && in_flight_.begin()->first < newest_done_)
    in_flight_.extract(in_flight_.begin()).mapped()->has_lapsed = true;
}

SHARDLIB_BODY void RowHolds::drop_abandoned(HostChannel const& host) {
  if (in_flight_.empty()) return;
  std::vector<Index> own;
  for (auto const& [lookup, hold] : in_flight_) {
    if (hold.use_count() == 1) own.push_back(lookup);
  }
  for (auto const& theirs : host.all_gather_lists("the lookups that are gone", own)) {
    for (Index const lookup : theirs) {
      if (auto const gone = in_flight_.extract(lookup)) gone.mapped()->has_lapsed = true;
      newest_done_ = std::max(newest_done_, lookup);
    }
  }
  drop_overtaken();
}

SHARDLIB_BODY RowHolds::Hold RowHolds::take(std::span<IdsSent const> sent) {
  Hold hold = std::make_shared<RowHold>(RowHold{++clock_, sent_});
  for (std::size_t t = 0; t < sent.size(); ++t) sent_[t] = sent_[t] + sent[t];
  in_flight_.emplace(clock_, hold);
  return hold;
}

SHARDLIB_BODY void RowHolds::release(Hold const& hold) {
  in_flight_.erase(hold->lookup);
  newest_done_ = std::max(newest_done_, hold->lookup);
}

SHARDLIB_BODY void RowHolds::keep_for_step(Hold const& hold, std::size_t table) {
  in_flight_.erase(hold->lookup);
  Hold& oldest = awaiting_step_[table];
  if (!oldest || hold->lookup < oldest->lookup) oldest = hold;
  newest_awaiting_ = std::max(newest_awaiting_, hold->lookup);
}

SHARDLIB_BODY void RowHolds::end_step() {
  std::ranges::fill(awaiting_step_, nullptr);
  newest_done_ = std::max(newest_done_, newest_awaiting_);
}

SHARDLIB_BODY void RowHolds::restart(Index clock) {
  *this = RowHolds{sent_.size()};
  clock_ = clock;
}

}  // namespace shardlib::detail
