#pragma once

#include <shardlib/embedding/table_layout.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

namespace shardlib::detail {

SHARDLIB_BODY Box TableLayout::box(std::size_t block) const {
  Range const down = rows_of(row_block_of(block));
  Range const across = columns(column_block_of(block));
  return {{down.begin, across.begin}, {down.size(), across.size()}};
}

SHARDLIB_BODY Index TableLayout::most_ids() const {
  // By Chernoff's bound, a block gets more of any `rows` ids with a chance below 10^-13.
  auto const deviation = static_cast<Index>(std::sqrt(static_cast<double>(block_rows))) + 1;
  return std::min(rows, block_rows + 8 * deviation + 24);
}

SHARDLIB_BODY Index TableLayout::stored_rows() const {
  // After a load, rows need some room to change places. The last row stays zero.
  return most_ids() + static_cast<Index>(row_blocks());
}

SHARDLIB_BODY std::vector<Box> TableLayout::boxes(Shape const& /*shape*/, int rank,
                                                  int /*ranks*/) const {
  std::vector<Box> own;
  for (std::size_t block = 0; block < ranks.size(); ++block) {
    if (ranks[block] == rank) own.push_back(box(block));
  }
  return own;
}

SHARDLIB_BODY std::vector<int> TableLayout::ranks_across(std::size_t block) const {
  std::vector<int> across;
  if (column_blocks() == 1) return across;
  for (std::size_t each = row_block_of(block); each < ranks.size(); each += row_blocks())
    across.push_back(ranks[each]);
  return across;
}

/// The ranks that a plan lists or implies, before empty blocks are left out.
inline std::vector<int> ranks_of_blocks(TablePlan const& plan, int rank_count) {
  auto const refuse = [&](std::string const& remedy) {
    return UsageError("the plan puts the ", plan.sharding, " table ", quote(plan.table),
                      " on ranks [", describe_ranks(plan.ranks), "]. ", remedy);
  };
  bool const is_replicated = plan.sharding == TableSharding::data_parallel;
  std::vector<int> ranks = plan.ranks;
  if (std::ranges::any_of(ranks, [&](int rank) { return rank < 0 || rank >= rank_count; }))
    throw refuse(concat("Use ranks from 0 to ", rank_count - 1, '.'));
  if (is_replicated && !ranks.empty()) throw refuse("List none: it is on all.");
  if (ranks.empty() && (is_replicated || plan.sharding == TableSharding::row_wise)) {
    ranks.resize(static_cast<std::size_t>(rank_count));
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  if (plan.sharding == TableSharding::table_wise && ranks.size() != 1)
    throw refuse("List just one.");
  if (ranks.empty()) throw refuse("List one for each block.");
  if (plan.sharding != TableSharding::grid && plan.column_blocks != 1)
    throw refuse("Leave column_blocks at 1, or make it a grid.");
  if (plan.column_blocks < 1 || std::ssize(ranks) % plan.column_blocks != 0) {
    throw refuse(
        concat("Its column_blocks is ", plan.column_blocks, ". Use a number that divides theirs."));
  }
  return ranks;
}

inline void require_mappable_ids(Table const& table, TablePlan const& plan,
                                 std::vector<int> ranks) {
  std::string const subject = "the table " + quote(plan.table) + " has open ids, ";
  if (!suits_open_ids(plan.sharding)) {
    throw UsageError(subject, "so it cannot be ", plan.sharding,
                     ". Make it table_wise, row_wise or table_row_wise.");
  }
  std::ranges::sort(ranks);
  if (auto const twice = std::ranges::adjacent_find(ranks); twice != ranks.end())
    throw UsageError(subject, "and two blocks on rank ", *twice, ". List each rank once.");
  if (Index const each = ceil_div(table.rows, Index{std::ssize(ranks)}); each > most_open_rows) {
    throw UsageError(subject, "and blocks of ", each, " rows, which is more than ",
                     Index{most_open_rows}, ". Spread it over more ranks.");
  }
}

SHARDLIB_BODY TableLayout layout_of(Table const& table, TablePlan const& plan, int rank_count) {
  if (plan.cache_rows < 0 || (plan.home == TableHome::memory && plan.cache_rows != 0)) {
    throw UsageError("the plan gives the table ", quote(table.name), " the home '", plan.home,
                     "' and a cache of ", plan.cache_rows,
                     " rows. Only another home than 'memory' has a cache, of 0 rows or more.");
  }
  std::vector<int> const listed = ranks_of_blocks(plan, rank_count);
  TableLayout layout{table.rows,     table.width, plan.sharding == TableSharding::data_parallel,
                     table.rows,     table.width, listed,
                     table.open_ids, plan.home,   plan.cache_rows};
  if (layout.is_open) require_mappable_ids(table, plan, listed);
  if (layout.is_replicated) return layout;
  bool const cuts_columns_only = plan.sharding == TableSharding::column_wise ||
                                 plan.sharding == TableSharding::table_column_wise;
  Index const across = cuts_columns_only ? std::ssize(listed) : plan.column_blocks;
  Index const down = std::ssize(listed) / across;
  layout.block_rows = ceil_div(table.rows, down);
  layout.block_width = ceil_div(table.width, across);
  layout.ranks.resize(layout.row_blocks() * layout.column_blocks());
  for (std::size_t block = 0; block < layout.ranks.size(); ++block) {
    layout.ranks[block] = listed[layout.column_block_of(block) * static_cast<std::size_t>(down) +
                                 layout.row_block_of(block)];
  }
  return layout;
}

SHARDLIB_BODY TableInit TableInit::of(Table const& table) {
  double const bound = std::sqrt(1 / static_cast<double>(table.rows));
  auto const chosen = table.init.value_or(init::Uniform{-bound, bound});
  auto const* const normal = std::get_if<init::Normal>(&chosen);
  return normal != nullptr ? TableInit{true, {}, *normal}
                           : TableInit{false, std::get<init::Uniform>(chosen), {}};
}

}  // namespace shardlib::detail
