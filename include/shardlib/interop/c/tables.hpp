#pragma once

#include <shardlib/embedding/dense_tables.hpp>
#include <shardlib/embedding/maybe_shard.hpp>
#include <shardlib/interop/c/plans.hpp>
#include <shardlib/interop/c/shards.hpp>
#include <shardlib/interop/dlpack.hpp>

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail::c {

template <>
struct Object<shardlib_tables> {
  static constexpr std::string_view name = "shardlib_tables";

  Object(Group<Place> const& world, Tables const& declared, MaybeShardOptions const& options)
      : tables{shardlib::maybe_shard(world, declared, options)} {}

  [[nodiscard]] ShardedTables<Place>& source() { return tables; }

  ShardedTables<Place> tables;
  std::vector<shardlib_shard> listed = c_shards(tables.shards());
  /// Set if the caller takes the gradients.
  std::optional<Scope> claim;
  /// What its dense optimizers share, for as long as one lives.
  std::weak_ptr<DenseTables<Place>> dense;
  DLDevice device = dlpack_device<Place>();
};

inline MaybeShardOptions tables_options(shardlib_tables_options const& given) {
  MaybeShardOptions options;
  if (given.plan.id != 0) options.plan = object_of(given.plan)->plan;
  options.planner = planner_options(understood(given.planner, "options.planner"));
  take(options.tables.capacity, given.capacity);
  options.tables.seed = given.seed;
  take(options.tables.gives_sums, given.gives_sums);
  if (given.folder != nullptr) options.tables.folder = given.folder;
  return options;
}

/// The C function that fills `result` with what `count` says of a table. It is collective.
template <class Result, class Count>
int count_in_table(shardlib_tables tables, char const* table, Result* result, Count count) {
  return with(tables, [&](Object<shardlib_tables>& own) {
    own.tables.group().host().together("the counts of a table", [&] {
      required(table, "table");
      required(result, "result");
    });
    *result = count(own.tables);
  });
}

/// A lookup that remembers its output and its gradient, since C asks for one feature at a time.
template <>
struct Object<shardlib_lookup> {
  static constexpr std::string_view name = "shardlib_lookup";

  Object(std::shared_ptr<Object<shardlib_tables>> of, LookupOptions const& options)
      : tables{std::move(of)}, lookup{tables->tables, options} {}

  [[nodiscard]] CallStream ordered(void* stream) const { return {tables->tables.group(), stream}; }

  /// Collective if it throws. The result must be sent next, and lasts until the next call.
  KeyedJagged begin_batch(shardlib_bags const* bags) {
    output.reset();
    gradient.reset();
    try {
      return bags == nullptr ? KeyedJagged{} : read(understood(*bags, "bags"));
    } catch (UsageError const&) {
      // No table has a feature without a name, so the other ranks throw too and do not wait.
      keys_.assign(1, "");
      ignoring_errors([&] { lookup.send_ids({keys_}); });
      throw;
    }
  }

  std::shared_ptr<Object<shardlib_tables>> tables;
  Lookup<Place> lookup;
  std::optional<Embeddings<float const>> output;
  std::optional<Embeddings<float>> gradient;

 private:
  KeyedJagged read(shardlib_bags const& bags) {
    std::span const keys = list_of(bags.keys, bags.key_count, "bags.keys");
    keys_.resize(keys.size());
    for (std::size_t i = 0; i < keys.size(); ++i) keys_[i] = required(keys[i], "bags.keys[i]");
    KeyedJagged input{.keys = keys_, .ids = list_of(bags.ids, bags.id_count, "bags.ids")};
    std::size_t count = bags.key_count * bags.samples;
    if (bags.batch_sizes != nullptr) {
      input.batch_sizes = {bags.batch_sizes, keys.size()};
      if (bags.samples != 0 ||
          std::ranges::any_of(input.batch_sizes, [](Index size) { return size < 0; })) {
        throw UsageError("the bags have `samples` ", bags.samples, " and `batch_sizes` [",
                         join(input.batch_sizes),
                         "]. Leave the first zero, and give sizes of 0 or more.");
      }
      count = 0;
      for (Index const size : input.batch_sizes) count += static_cast<std::size_t>(size);
    }
    if (bags.offsets != nullptr) input.offsets = {bags.offsets, count + 1};
    if (bags.offsets == nullptr || bags.lengths != nullptr)
      input.lengths = list_of(bags.lengths, count, "bags.lengths");
    if (bags.weights != nullptr) input.weights = {bags.weights, bags.id_count};
    return input;
  }

  /// Kept, so that a lookup with the same keys allocates nothing.
  std::vector<std::string> keys_;
};

using LookupObject = Object<shardlib_lookup>;

template <class T>
shardlib_rows rows_of(std::optional<Embeddings<T>> const& all, char const* feature,
                      char const* remedy) {
  if (!all) throw UsageError("the lookup has no such rows now. Call ", remedy, " first.");
  if (feature != nullptr) {
    RowsView<T> const view = (*all)[feature];
    return {const_cast<float*>(view.data), view.rows, view.width, view.pitch};
  }
  TensorView<T> const pooled = all->pooled();
  Shape const& shape = pooled.shape();
  return {const_cast<float*>(pooled.data()), shape[0], shape[1], shape[1]};
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_tables_create(shardlib_group group, shardlib_table const* declared, size_t count,
                           shardlib_tables_options const* options, shardlib_tables* tables) {
  return with(group, [&](Group<Place> const& world) {
    auto const checked = together(world, "the set-up of tables", [&] {
      required(tables, "tables");
      return std::pair{tables_of(declared, count), tables_options(or_zeros(options))};
    });
    create(*tables, world, checked.first, checked.second);
  });
}

int shardlib_tables_plan(shardlib_tables tables, shardlib_plan* plan) {
  return with(tables, [&](auto& own) { create(*required(plan, "plan"), own.tables.plan()); });
}

int shardlib_tables_cache_report(shardlib_tables tables, char const* table,
                                 shardlib_cache_report* report) {
  return count_in_table(tables, table, report, [&](ShardedTables<Place>& all) {
    CacheReport const found = all.cache_report(table);
    return shardlib_cache_report{found.ids, found.misses, found.rows, {}};
  });
}

int shardlib_tables_id_counts(shardlib_tables tables, char const* table,
                              shardlib_id_counts* counts) {
  return count_in_table(tables, table, counts, [&](ShardedTables<Place>& all) {
    IdCounts const found = all.id_counts(table);
    return shardlib_id_counts{found.held,      found.hits,   found.admissions,
                              found.evictions, found.misses, {}};
  });
}

int shardlib_tables_begin_backward_pass(shardlib_tables tables, float weight, float const* loss,
                                        int lookups, void* stream) {
  return with_source(tables, stream, [&](auto& source, auto on) {
    source.begin_backward_pass({weight, loss}, lookups, on);
  });
}

int shardlib_tables_begin_access(shardlib_tables tables, void* stream,
                                 shardlib_shard const** shards, size_t* count) {
  return begin_access_to(tables, stream, shards, count);
}

int shardlib_tables_end_write(shardlib_tables tables, void* stream) {
  return with_source(tables, stream, [](auto& source, auto on) { source.end_write(on); });
}

int shardlib_tables_destroy(shardlib_tables tables) { return destroy(tables); }

int shardlib_lookup_create_with(shardlib_tables tables, shardlib_lookup_options const* options,
                                shardlib_lookup* lookup) {
  return guarded([&] {
    LookupOptions given;
    take(given.evaluation, or_zeros(options).evaluation);
    create(*required(lookup, "lookup"), object_of(tables), given);
  });
}

int shardlib_lookup_create(shardlib_tables tables, shardlib_lookup* lookup) {
  return shardlib_lookup_create_with(tables, nullptr, lookup);
}

int shardlib_lookup_forward(shardlib_lookup lookup, shardlib_bags const* bags, void* stream) {
  return with(lookup, [&](LookupObject& own) {
    own.output = own.lookup.forward(own.begin_batch(bags), own.ordered(stream).get());
  });
}

int shardlib_lookup_send_ids(shardlib_lookup lookup, shardlib_bags const* bags) {
  return with(lookup, [&](LookupObject& own) { own.lookup.send_ids(own.begin_batch(bags)); });
}

int shardlib_lookup_send_ids_after(shardlib_lookup lookup, shardlib_bags const* bags,
                                   void* stream) {
  return with(lookup, [&](LookupObject& own) {
    own.lookup.send_ids(own.begin_batch(bags), own.ordered(stream).get());
  });
}

int shardlib_lookup_look_up(shardlib_lookup lookup) {
  return with(lookup, [](LookupObject& own) { own.lookup.look_up(); });
}

int shardlib_lookup_return_rows(shardlib_lookup lookup, void* stream) {
  return with(lookup, [&](LookupObject& own) {
    own.output = own.lookup.return_rows(own.ordered(stream).get());
  });
}

int shardlib_lookup_acquire_gradients(shardlib_lookup lookup, void* stream) {
  return with(lookup, [&](LookupObject& own) {
    own.gradient = own.lookup.gradients(own.ordered(stream).get());
  });
}

int shardlib_lookup_output(shardlib_lookup lookup, char const* feature, shardlib_rows* rows) {
  return with(lookup, [&](LookupObject& own) {
    *required(rows, "rows") = rows_of(own.output, feature, "shardlib_lookup_forward");
  });
}

int shardlib_lookup_gradient(shardlib_lookup lookup, char const* feature, shardlib_rows* rows) {
  return with(lookup, [&](LookupObject& own) {
    *required(rows, "rows") = rows_of(own.gradient, feature, "shardlib_lookup_acquire_gradients");
  });
}

int shardlib_lookup_backward(shardlib_lookup lookup, void* stream) {
  return with(lookup, [&](LookupObject& own) {
    own.lookup.backward(own.ordered(stream).get());
    own.gradient.reset();
  });
}

int shardlib_lookup_destroy(shardlib_lookup lookup) { return destroy(lookup); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
