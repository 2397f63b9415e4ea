#pragma once

#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/optim/sparse_optimizer.hpp>

#include <string>
#include <vector>

#include "support/harness.hpp"

namespace test {

using ShardedTables = sl::ShardedTables<Place>;

/// Owns what a `KeyedJagged` points at.
struct Bags {
  std::vector<std::string> keys{};
  std::vector<Index> lengths{};
  std::vector<Index> ids{};
  std::vector<float> weights{};

  operator sl::KeyedJagged() const { return {keys, lengths, ids, weights}; }
};

/// Every table under one sharding, on ranks that differ from table to table.
inline sl::EmbeddingPlan plan_with(sl::Tables const& tables, sl::TableSharding sharding,
                                   int ranks) {
  sl::EmbeddingPlan plan{ranks};
  for (int t = 0; sl::Table const& table : tables.all()) {
    std::vector<int> holders;
    if (sharding == sl::TableSharding::table_wise) holders = {t % ranks};
    if (sharding == sl::TableSharding::column_wise)
      holders = {(t + 1) % ranks, t % ranks, (t + 1) % ranks};
    for (int rank = ranks / 2; sharding == sl::TableSharding::table_row_wise && rank < ranks;
         ++rank)
      holders.push_back(rank);
    if (sharding == sl::TableSharding::table_column_wise) holders = {ranks - 1, ranks / 2};
    // A rank may meet a grid in several rows and columns. A table of three rows has empty blocks.
    bool const is_grid = sharding == sl::TableSharding::grid;
    for (int block = 0; is_grid && block < 8; ++block)
      holders.push_back((t + block * 5 / 3) % ranks);
    plan.tables.push_back({table.name, sharding, holders, is_grid ? 2 : 1});
    ++t;
  }
  return plan;
}

inline constexpr std::array all_shardings{
    sl::TableSharding::table_wise,       sl::TableSharding::row_wise,
    sl::TableSharding::column_wise,      sl::TableSharding::table_row_wise,
    sl::TableSharding::data_parallel,    sl::TableSharding::grid,
    sl::TableSharding::table_column_wise};

/// Without the gaps between its rows.
inline std::vector<float> download(Group const& world, sl::RowsView<float const> const& view) {
  std::vector const all =
      download(world, view.data, view.rows == 0 ? 0 : (view.rows - 1) * view.pitch + view.width);
  std::vector<float> values;
  for (Index row = 0; row < view.rows; ++row) {
    values.insert(values.end(), all.begin() + row * view.pitch,
                  all.begin() + row * view.pitch + view.width);
  }
  return values;
}

inline void upload(Group const& world, sl::RowsView<float> const& view,
                   std::vector<float> const& values) {
  auto const bytes = [](Index count) { return static_cast<std::size_t>(count) * sizeof(float); };
  Place::copy_rows({view.data, bytes(view.pitch), values.data(), bytes(view.width),
                    bytes(view.width), static_cast<std::size_t>(view.rows)},
                   world.stream());
}

/// Calls `visit(shard, position in its tensor, value)` for each fp32 element that this rank holds.
template <class Source, class Visit>
void for_each_element(Source& source, Visit visit) {
  source.begin_access(source.group().stream());
  for (sl::Shard const& shard : source.shards()) {
    if (shard.dtype != sl::DType::float32) continue;
    for (Index i = 0; float const value : download(source.group(), static_cast<float*>(shard.data),
                                                   shard.part.size())) {
      visit(shard, shard.box.global_index(shard.tensor->shape, i++), value);
    }
  }
}

}  // namespace test
