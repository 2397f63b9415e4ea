#pragma once

#include <shardlib/comm/mesh.hpp>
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
                         megabytes(needed), describe_dense(options), ", and is short by ",
                         megabytes(shortfall), ". Plan again.");
}

}  // namespace shardlib::detail

namespace shardlib {

template <Placement Place>
EmbeddingPlan plan_tables(Group<Place> const& world, Tables const& tables, PlannerOptions options) {
  constexpr std::string_view what = "the planning of tables";
  options.ranks = world.size();
  options.on_gpu = Place::memory == Memory::device;
  std::vector<std::uint64_t> const hosts = hosts_of(world.host());
  // The CPU ranks of a host share its memory.
  auto const sharers = static_cast<std::uint64_t>(
      options.on_gpu ? 1
                     : std::ranges::count(hosts, hosts[static_cast<std::size_t>(world.rank())]));
  auto const shares = world.host().all_gather(what, std::uint64_t{Place::free_memory()} / sharers);
  if (!options.memory_bytes) options.memory_bytes = std::ranges::min(shares);
  EmbeddingPlan plan;
  world.host().together(
      what, [&] { plan = detail::plan_on_hosts(tables, options, MeshShape::by_host(hosts)); });
  return plan;
}

template <class Place>
std::enable_if_t<Placement<Place>, ShardedTables<Place>> maybe_shard(
    Group<Place> const& world, Tables const& tables, MaybeShardOptions const& options) {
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
