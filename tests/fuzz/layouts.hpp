#pragma once

#include <shardlib/embedding/plan_file.hpp>
#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/tensor/shard_placement.hpp>

#include <array>
#include <string>

#include "fuzz/target.hpp"

// Placements and plans, which people write by hand.

namespace fuzz {

inline void run_placement(std::string_view input) {
  std::array<std::string, 2> const workers{"trainer", "ps 1"};
  sl::ShardPlacement placement;
  auto const parse = [&] { placement = sl::ShardPlacement::parse(input, workers); };
  if (!accepts<sl::UsageError>("the placement", parse)) return;
  require(placement.rank.value_or(0) >= 0 && placement.index.value_or(0) >= 0, "no minus sign");
  require(!placement.index || placement.device == sl::DeviceKind::cuda, "only GPUs are numbered");
  require(sl::ShardPlacement::parse(to_string(placement)) == placement, "it reads back");
  accepts<sl::UsageError>("the placement", [&] {
    require(sl::detail::owner_of(placement, 4) < 4, "the owner is in the group");
  });
}

inline Seeds placement_seeds() {
  Seeds seeds{"trainer/cuda:1", "ps 1", "cpu:0"};
  for (char const* const text : {"rank:12/cuda:3", "rank:0", "cuda"})
    seeds.push_back(to_string(sl::ShardPlacement{text}));
  return seeds;
}

inline void run_plan(std::string_view input) {
  static Scratch const folder{"plan"};
  fs::path const path = put(folder / "plan.json", input);
  sl::EmbeddingPlan plan;
  if (!accepts<sl::FileError>(path.native(), [&] { plan = sl::load_plan(path); })) return;
  sl::save_plan(path, plan);
  require(sl::load_plan(path) == plan, "a plan reads back");
  std::string const shown = to_string(plan);
  require(sl::printable(shown, "\n") == shown, "a plan prints as plain text");

  constexpr int most_ranks = 64;  // a plan is only ever laid out on a group of its own size
  if (plan.ranks > most_ranks) return;
  for (sl::TablePlan const& each : plan.tables) {
    accepts<sl::UsageError>("the plan", [&] {
      sl::Table const table{each.table, 37, 12};
      auto const layout = sl::detail::layout_of(table, each, plan.ranks);
      sl::Index held = 0;
      for (int rank = 0; rank < plan.ranks && layout.is_primary(rank); ++rank) {
        for (sl::Box const& box : layout.boxes({}, rank, plan.ranks)) held += box.numel();
      }
      require(held == table.rows * table.width, "the blocks make up the table");
    });
  }
}

inline Seeds plan_seeds() {
  using enum sl::TableSharding;
  return {to_json(sl::EmbeddingPlan{}),
          to_json(sl::EmbeddingPlan{
              4,
              {{"users", row_wise},
               {"films", column_wise, {2, 3, 2}},
               {"\"é\"", table_wise, {1}},
               {"days", data_parallel},
               {"items", grid, {0, 1, 2, 3, 0, 1}, 3},
               {"words", table_column_wise, {2, 3}, 1, sl::TableHome::file, 4096}},
              {sl::Wire::fp8_rowwise},
              {sl::Wire::fp16, 0.125F}})};
}

}  // namespace fuzz
