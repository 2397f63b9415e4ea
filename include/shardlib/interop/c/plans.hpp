#pragma once

#include <shardlib/embedding/plan_file.hpp>
#include <shardlib/embedding/planner.hpp>
#include <shardlib/interop/c/boundary.hpp>
#include <shardlib/optim/row_rules.hpp>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

static_assert(SHARDLIB_POOL_NONE == static_cast<int>(Pooling::none));
static_assert(SHARDLIB_GRID == 1 << static_cast<int>(TableSharding::grid));
static_assert(SHARDLIB_HOME_FILE == 1 << static_cast<int>(TableHome::file));
static_assert(SHARDLIB_WIRE_MX4 == static_cast<int>(Wire::mx4));

/// Calls `visit` with a rule that has its default options.
template <class Visit>
auto visit_row_rule(int rule, Visit visit) {
  auto const kind = enumerator(rule, SHARDLIB_ROWS_ADAM, "shardlib_row_rule");
  if (kind == SHARDLIB_ROWS_ADAGRAD) return visit(rows::Adagrad{});
  if (kind == SHARDLIB_ROWS_SGD) return visit(rows::Sgd{});
  if (kind == SHARDLIB_ROWS_ADAM) return visit(rows::Adam{});
  return visit(rows::RowwiseAdagrad{});
}

/// The enumerators, from zero to `last`, whose bits a `field` of a table has.
template <class Enum>
std::vector<Enum> bits_of(shardlib_table const& table, std::int64_t bits, Enum last,
                          char const* field, char const* c_enum) {
  if (bits < 0 || bits >= 2 << static_cast<int>(last)) {
    throw UsageError("the table ", quote(table.name), " has the ", field, ' ', bits,
                     ". Use the bits of ", c_enum, '.');
  }
  std::vector<Enum> chosen;
  for (int bit = 0; bits >> bit != 0; ++bit) {
    if ((bits >> bit & 1) != 0) chosen.push_back(static_cast<Enum>(bit));
  }
  return chosen;
}

inline TableConstraints constraints_of(shardlib_table const& given) {
  TableConstraints constraints;
  constraints.shardings =
      bits_of(given, given.shardings, TableSharding::grid, "shardings", "shardlib_table_sharding");
  constraints.homes = bits_of(given, given.homes, TableHome::file, "homes", "shardlib_table_home");
  take(constraints.cache_rows, given.cache_rows);
  if (given.batch_sizes != nullptr)
    constraints.batch_sizes.assign(
        given.batch_sizes, given.batch_sizes + std::max<std::size_t>(given.feature_count, 1));
  take(constraints.ids_per_bag.front(), given.ids_per_bag);
  take(constraints.min_partition, given.min_partition);
  take(constraints.is_weighted, given.is_weighted);
  constraints.optimizer =
      visit_row_rule(given.rule, [](auto rule) { return StateSize::of<decltype(rule)>(); });
  return constraints;
}

inline Table table_of(shardlib_table const& given) {
  Table table{required(given.name, "table.name"), given.rows, given.width, dtype_named(given.dtype),
              enumerator(given.pooling, Pooling::none, "shardlib_pooling")};
  for (char const* const feature : list_of(given.features, given.feature_count, "table.features"))
    table.features.emplace_back(required(feature, "table.features[i]"));
  auto const kind = enumerator(given.init, SHARDLIB_INIT_NORMAL, "shardlib_init_kind");
  if (kind == SHARDLIB_INIT_UNIFORM) {
    table.init = init::Uniform{given.first, given.second};
  } else if (kind == SHARDLIB_INIT_NORMAL) {
    table.init = init::Normal{given.first, given.second};
  } else if (given.first != 0 || given.second != 0) {
    throw UsageError("the table ", quote(table.name),
                     " has numbers for an init op, but none that it can use. Set `init` to "
                     "SHARDLIB_INIT_UNIFORM or SHARDLIB_INIT_NORMAL.");
  }
  table.constraints = constraints_of(given);
  take(table.open_ids, given.open_ids);
  return table;
}

inline Tables tables_of(shardlib_table const* declared, std::size_t count) {
  Tables tables;
  for (shardlib_table const& each : list_of(declared, count, "tables"))
    tables.add(table_of(understood(each, "table")));
  return tables;
}

inline PlannerOptions planner_options(shardlib_planner_options const& given) {
  PlannerOptions options;
  take(options.ranks, given.ranks);
  take(options.ranks_per_host, given.ranks_per_host);
  take(options.on_gpu, given.on_gpu);
  take(options.micro_batch, given.micro_batch);
  take(options.accumulation, given.accumulation);
  take(options.memory_bytes, given.memory_bytes);
  take(options.dense_bytes, given.dense_bytes);
  take(options.host_memory_bytes, given.host_memory_bytes);
  take(options.offloaded_bytes, given.offloaded_bytes);
  take(options.disk_bytes, given.disk_bytes);
  take(options.reservation, given.reservation);
  options.forward.wire = enumerator(given.forward_wire, Wire::mx4, "shardlib_wire");
  options.backward.wire = enumerator(given.backward_wire, Wire::mx4, "shardlib_wire");
  take(options.forward.scale, given.forward_scale);
  take(options.backward.scale, given.backward_scale);
  return options;
}

template <>
struct Object<shardlib_plan> {
  static constexpr std::string_view name = "shardlib_plan";

  explicit Object(EmbeddingPlan made) : plan{std::move(made)} {}

  EmbeddingPlan plan;
  std::string description = to_string(plan);
};

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_plan_tables(shardlib_table const* tables, size_t count,
                         shardlib_planner_options const* options, shardlib_plan* plan) {
  return guarded([&] {
    create(*required(plan, "plan"),
           shardlib::plan_tables(tables_of(tables, count), planner_options(or_zeros(options))));
  });
}

int shardlib_plan_load(char const* path, shardlib_plan* plan) {
  return guarded([&] { create(*required(plan, "plan"), load_plan(required(path, "path"))); });
}

int shardlib_plan_save(shardlib_plan plan, char const* path) {
  return with(plan, [&](auto& own) { save_plan(required(path, "path"), own.plan); });
}

int shardlib_plan_describe(shardlib_plan plan, char const** text) {
  return with(plan, [&](auto& own) { *required(text, "text") = own.description.c_str(); });
}

int shardlib_plan_destroy(shardlib_plan plan) { return destroy(plan); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
