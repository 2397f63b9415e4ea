#pragma once

#include <shardlib/embedding/tables.hpp>

#include <algorithm>

namespace shardlib {

SHARDLIB_BODY Tables::Tables(std::initializer_list<Table> tables) {
  for (Table const& table : tables) add(table);
}

SHARDLIB_BODY void Tables::add(Table table) {
  if (table.features.empty()) table.features = {table.name};
  check(table);
  table.constraints.ids_per_bag.resize(table.features.size(),
                                       table.constraints.ids_per_bag.front());
  if (std::vector<Index>& sizes = table.constraints.batch_sizes; !sizes.empty())
    sizes.resize(table.features.size(), Index{sizes.front()});
  table_ids_.emplace(table.name, tables_.size());
  for (std::string const& name : table.features) {
    feature_ids_.emplace(name, features_.size());
    features_.push_back({name, tables_.size()});
  }
  tables_.push_back(std::move(table));
}

SHARDLIB_BODY std::optional<std::size_t> Tables::find(Ids const& ids, std::string_view name) {
  auto const found = ids.find(name);
  return found == ids.end() ? std::nullopt : std::optional{found->second};
}

SHARDLIB_BODY void Tables::check(Table const& table) const {
  std::string const subject = "the table " + detail::quote(table.name);
  if (table.name.empty() || find_table(table.name))
    throw UsageError(subject, " needs a name of its own.");
  if (table.rows < 1 || table.width < 1 || table.width > max_width) {
    throw ShapeError(subject, " is ", table.rows, " by ", table.width,
                     ". Use 1 or more rows, and a width from 1 to ", Index{max_width}, '.');
  }
  static_cast<void>(Shape{table.rows, table.width}.numel());
  if (!is_training_dtype(table.dtype)) {
    throw UsageError(subject, " holds ", table.dtype, ". Use float32, bfloat16 or float16.");
  }
  for (std::string const& name : table.features) {
    if (!find_feature(name) && std::ranges::count(table.features, name) == 1) continue;
    throw UsageError("the feature ", detail::quote(name), " of ", subject,
                     " is taken. Give each its own name.");
  }
  TableConstraints const& given = table.constraints;
  bool const fits =
      given.ids_per_bag.size() == 1 || given.ids_per_bag.size() == table.features.size();
  auto const is_sound = [](double ids) { return is_finite(ids) && ids >= 0 && ids < 1e12; };
  if (!fits || !std::ranges::all_of(given.ids_per_bag, is_sound) || given.min_partition < 1) {
    throw UsageError(subject, " has ids_per_bag [", detail::join(given.ids_per_bag),
                     "] and min_partition ", given.min_partition,
                     ". Give one count of 0 or more, or one for each feature, and 1 or more.");
  }
  if ((given.batch_sizes.size() > 1 && given.batch_sizes.size() != table.features.size()) ||
      std::ranges::any_of(given.batch_sizes, [](Index size) { return size < 0; })) {
    throw UsageError(subject, " has batch_sizes [", detail::join(given.batch_sizes),
                     "]. Give one size of 0 or more, or one for each feature.");
  }
  if (given.cache_rows.value_or(0) < 0)
    throw UsageError(subject, " has cache_rows ", given.cache_rows.value_or(0), ". Use 0 or more.");
}

}  // namespace shardlib
