#pragma once

#include <shardlib/embedding/lookup_output.hpp>

namespace shardlib::detail {

SHARDLIB_BODY void OutputLayout::arrange(Tables const& tables, Index sample_count,
                                         Callback<Index(std::size_t)> rows_of) {
  samples = sample_count;
  pooled_width = 0;
  for (Table const& table : tables.all()) {
    pooled_width += table.pooling == Pooling::none ? 0 : table.width * std::ssize(table.features);
  }
  size = samples * pooled_width;
  features.clear();
  for (Index column = 0; Tables::Feature const& feature : tables.features()) {
    Table const& table = tables.all()[feature.table];
    if (table.pooling != Pooling::none) {
      features.push_back(
          {std::exchange(column, column + table.width), samples, table.width, pooled_width});
      continue;
    }
    features.push_back(
        {round_up(size, block_size), rows_of(features.size()), table.width, table.width});
    size = features.back().at + features.back().rows * table.width;
  }
}

}  // namespace shardlib::detail
