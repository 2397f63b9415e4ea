#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/device/host_memory.hpp>
#include <shardlib/embedding/maybe_shard.hpp>

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <vector>

namespace shardlib::detail {

/// Holds a ready plan to the limits that the options set, and to no default.
inline void require_fit(Tables const& tables, EmbeddingPlan const& plan, PlannerOptions options) {
  bool const limits_homes =
      (options.on_gpu ? options.host_memory_bytes : options.disk_bytes).has_value();
  if (!options.memory_bytes && !limits_homes) return;
  options.ranks = plan.ranks;
  std::vector<RankLoad> const loads = estimate_loads(tables, plan, options);
  CostModel const model{options};
  auto const require = [&](auto measure, double capacity, std::string const& where) {
    auto const fullest = std::ranges::max_element(loads, {}, measure);
    auto const needed = static_cast<double>(std::invoke(measure, *fullest));
    if (needed <= capacity) return;
    throw OutOfMemoryError("the plan does not fit: rank ", fullest - loads.begin(), " needs ",
                           megabytes(needed), where, ", and is short by ",
                           megabytes(needed - capacity), ". Plan again.");
  };
  if (options.memory_bytes)
    require(&RankLoad::bytes, model.capacity().memory, describe_dense(options));
  if (limits_homes)
    require(&RankLoad::home_bytes, model.capacity().home, concat(" of ", model.outer_medium()));
}

/// The bytes that are free where a folder is, or would be made.
inline std::uint64_t free_disk(std::filesystem::path const& folder) {
  std::error_code error;
  for (auto path = absolute(folder, error); !error; path = path.parent_path()) {
    std::uint64_t const bytes = space(path, error).available;
    if (!error) return bytes;
    if (error == std::errc::no_such_file_or_directory && path.has_relative_path()) error.clear();
  }
  throw FileError("cannot tell how much is free in ", quote(folder.string()), ": ", error.message(),
                  ". Give a folder that every rank can write to.");
}

/// `ulimit -d` counts whole stacks, and caches that took their room would leave a run unable to
/// save. A rank's threads fetch rows, keep two locks and write in the background.
inline std::uint64_t bytes_of_later_stacks() {
  constexpr std::uint64_t threads = 4;
  std::size_t bytes = 0;
  if (pthread_attr_t defaults{}; ::pthread_attr_init(&defaults) == 0) {
    ::pthread_attr_getstacksize(&defaults, &bytes);
    ::pthread_attr_destroy(&defaults);
  }
  return threads * bytes;
}

/// What one rank makes of a plan for more. Tables are whole, and if there are homes behind its
/// memory, those go there that had one or do not fit.
template <class Place>
EmbeddingPlan plan_alone(Group<Place> const& world, Tables const& tables,
                         EmbeddingPlan const& given, PlannerOptions options,
                         std::filesystem::path const& folder) {
  auto const matched = match(tables, given);
  if (!options.on_gpu && folder.empty()) {
    EmbeddingPlan plan{1, {}, given.forward, given.backward};
    for (TablePlan const& each : given.tables)
      plan.tables.push_back({each.table, TableSharding::table_wise, {0}});
    return plan;
  }
  Tables whole;
  for (std::size_t t = 0; Table table : tables.all()) {
    TablePlan const& each = *matched[t++];
    table.constraints.shardings = {TableSharding::table_wise};
    table.constraints.homes.clear();
    if (each.home != TableHome::memory) {
      table.constraints.homes = {TableHome::host, TableHome::file};
      table.constraints.cache_rows = each.cache_rows;
    }
    whole.add(std::move(table));
  }
  options.ranks_per_host.reset();
  options.forward = given.forward;
  options.backward = given.backward;
  return plan_tables(world, whole, options, folder);
}

}  // namespace shardlib::detail

namespace shardlib {

template <Placement Place>
EmbeddingPlan plan_tables(Group<Place> const& world, Tables const& tables, PlannerOptions options,
                          std::filesystem::path const& folder) {
  constexpr std::string_view what = "the planning of tables";
  options.ranks = world.size();
  options.on_gpu = Place::memory == Memory::device;
  world.host().agree(what, folder.empty() ? "no folder" : "a folder");
  std::vector<std::uint64_t> const hosts = hosts_of(world.host());
  // The ranks of a host share its memory and its disk, and those of a process its limit.
  auto const own_rank = static_cast<std::size_t>(world.rank());
  std::vector const processes = world.host().all_gather(
      what, detail::mix(hosts[own_rank], static_cast<std::uint64_t>(::getpid())));
  auto const sharers = static_cast<std::uint64_t>(std::ranges::count(hosts, hosts[own_rank]));
  auto const threads =
      static_cast<std::uint64_t>(std::ranges::count(processes, processes[own_rank]));
  auto const least = [&](std::uint64_t own) {
    return std::ranges::min(world.host().all_gather(what, own));
  };
  std::uint64_t allowed = detail::free_process_memory() / threads;
  if (!folder.empty()) allowed -= std::min(allowed, detail::bytes_of_later_stacks());
  std::uint64_t const host_memory = least(std::min(detail::free_host_memory() / sharers, allowed));
  std::uint64_t const memory = options.on_gpu ? least(Place::free_memory()) : host_memory;
  if (!options.memory_bytes) options.memory_bytes = memory;
  if (!options.host_memory_bytes) options.host_memory_bytes = host_memory;
  if (!options.on_gpu && !folder.empty()) {
    std::uint64_t disk = 0;
    world.host().together(what, [&] { disk = detail::free_disk(folder) / sharers; });
    options.disk_bytes = least(std::min(disk, options.disk_bytes.value_or(disk)));
  }
  EmbeddingPlan plan;
  world.host().together(
      what, [&] { plan = detail::plan_on_hosts(tables, options, MeshShape::by_host(hosts)); });
  return plan;
}

template <class Place>
std::enable_if_t<Placement<Place>, ShardedTables<Place>> maybe_shard(
    Group<Place> const& world, Tables const& tables, MaybeShardOptions const& options) {
  constexpr std::string_view what = "the planning of tables";
  world.host().agree(what, options.plan ? "a ready plan" : "no plan");
  std::filesystem::path const& folder = options.tables.folder;
  PlannerOptions planner = options.planner;
  planner.on_gpu = Place::memory == Memory::device;
  if (folder.empty()) planner.disk_bytes.reset();
  if (!options.plan)
    return {world, tables, plan_tables(world, tables, planner, folder), options.tables};

  EmbeddingPlan plan = world.size() == 1 && options.plan->ranks > 1
                           ? detail::plan_alone(world, tables, *options.plan, planner, folder)
                           : *options.plan;
  world.host().together(what, [&] { detail::require_fit(tables, plan, planner); });
  return {world, tables, std::move(plan), options.tables};
}

}  // namespace shardlib
