#pragma once

#include <shardlib/embedding/table_layout.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

namespace shardlib::detail {

SHARDLIB_BODY Box TableLayout::box(std::size_t block) const {
  Range const down = chunk(rows, block_rows, static_cast<Index>(row_block_of(block)));
  Range const across = columns(column_block_of(block));
  return {{down.begin, across.begin}, {down.size(), across.size()}};
}

SHARDLIB_BODY std::vector<Box> TableLayout::boxes(Shape const& /*shape*/, int rank,
                                                  int /*ranks*/) const {
  std::vector<Box> own;
  for (std::size_t block = 0; block < ranks.size(); ++block) {
    if (ranks[block] == rank) own.push_back(box(block));
  }
  return own;
}

SHARDLIB_BODY TableLayout layout_of(Table const& table, TablePlan const& plan, int rank_count) {
  auto const refuse = [&](std::string const& remedy) {
    return UsageError("the plan puts the ", plan.sharding, " table ", quote(table.name),
                      " on ranks [", describe_ranks(plan.ranks), "]. ", remedy);
  };
  TableLayout layout{table.rows, table.width, plan.sharding == TableSharding::data_parallel,
                     table.rows, table.width, plan.ranks};
  if (std::ranges::any_of(plan.ranks, [&](int rank) { return rank < 0 || rank >= rank_count; })) {
    throw refuse(concat("Use ranks from 0 to ", rank_count - 1, '.'));
  }
  if (layout.is_replicated && !plan.ranks.empty()) throw refuse("List none: it is on all.");
  if (plan.ranks.empty() && (layout.is_replicated || plan.sharding == TableSharding::row_wise)) {
    layout.ranks.resize(static_cast<std::size_t>(rank_count));
    std::iota(layout.ranks.begin(), layout.ranks.end(), 0);
  }
  if (layout.is_replicated) return layout;
  if (plan.sharding == TableSharding::table_wise && plan.ranks.size() != 1)
    throw refuse("List just one.");
  if (layout.ranks.empty()) throw refuse("List one for each block.");
  Index& cut = plan.sharding == TableSharding::column_wise ? layout.block_width : layout.block_rows;
  cut = ceil_div(cut, Index{std::ssize(layout.ranks)});
  layout.ranks.resize(layout.row_blocks() * layout.column_blocks());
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
