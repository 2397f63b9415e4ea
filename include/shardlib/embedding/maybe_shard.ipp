#pragma once

#include <shardlib/device/host_id.hpp>
#include <shardlib/embedding/maybe_shard.hpp>

#include <algorithm>
#include <vector>

namespace shardlib::detail {

inline void require_fit(Tables const& tables, EmbeddingPlan const& plan, PlannerOptions options) {
  options.ranks = plan.ranks;
  std::vector<RankLoad> const loads = estimate_loads(tables, plan, options);
  auto const fullest = std::ranges::max_element(loads, {}, &RankLoad::bytes);
  auto const needed = static_cast<double>(fullest->bytes());
  double const shortfall = needed - CostModel{options}.capacity();
  if (shortfall <= 0) return;
  throw OutOfMemoryError("the plan does not fit: rank ", fullest - loads.begin(), " needs ",
                         megabytes(needed), ", and is short by ", megabytes(shortfall),
                         ". Plan again.");
}

}  // namespace shardlib::detail

namespace shardlib {

template <class Place>
EmbeddingPlan plan_tables(Group<Place> const& world, Tables const& tables, PlannerOptions options) {
  constexpr std::string_view what = "the planning of tables";
  struct Machine {
    std::uint64_t host, free;
  };
  auto const all = world.host().all_gather(what, Machine{detail::host_id(), Place::free_memory()});
  auto const local = static_cast<int>(std::ranges::count(all, all.front().host, &Machine::host));
  bool is_regular = world.size() % local == 0;
  for (int rank = 0; rank < world.size(); ++rank)
    is_regular &= all[rank].host == all[rank - rank % local].host;

  options.ranks = world.size();
  options.on_gpu = Place::memory == Memory::device;
  if (!options.ranks_per_host) options.ranks_per_host = is_regular ? local : 1;
  if (!options.memory_bytes) {
    options.memory_bytes =
        std::ranges::min(all, {}, &Machine::free).free / (options.on_gpu ? 1 : local);
  }
  EmbeddingPlan plan;
  world.host().together(what, [&] { plan = plan_tables(tables, options); });
  return plan;
}

template <class Place>
ShardedTables<Place> maybe_shard(Group<Place> const& world, Tables const& tables,
                                 MaybeShardOptions const& options) {
  world.host().agree("the planning of tables", options.plan ? "a ready plan" : "no plan");
  EmbeddingPlan plan = options.plan ? *options.plan : plan_tables(world, tables, options.planner);
  if (world.size() == 1 && plan.ranks > 1) {
    for (TablePlan& each : plan.tables) each = {each.table, TableSharding::table_wise, {0}};
    plan = {1, plan.tables, plan.forward, plan.backward};
  }
  world.host().together("the planning of tables", [&] {
    if (options.plan && options.planner.memory_bytes)
      detail::require_fit(tables, plan, options.planner);
  });
  return {world, tables, std::move(plan), options.tables};
}

}  // namespace shardlib
