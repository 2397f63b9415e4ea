#pragma once

#include <shardlib/embedding/open/open_tables.hpp>
#include <shardlib/embedding/sharded_tables.hpp>

#include <algorithm>

namespace shardlib {

template <class Place>
ShardedTables<Place>::ShardedTables(Group<Place> const& world, Tables tables, EmbeddingPlan plan,
                                    TableOptions const& options)
    : world_{world},
      side_{world.side_stream()},
      tables_{std::move(tables)},
      plan_{std::move(plan)},
      options_{options},
      routes_(static_cast<std::size_t>(world.size())),
      store_{world, options.folder},
      weighing_{world, options.gives_sums, *status_},
      last_use_{world.stream()} {
  status_->reports_passes = status_->keeps_replicas_equal = true;
  status_->number = world.lineage().number_a_source();
  agree();
  if (std::ranges::any_of(layouts_, &detail::TableLayout::is_open)) {
    open_ = std::make_unique<detail::OpenTables<Place>>(world_, store_, blocks_, *status_,
                                                        weight_version_, options_.seed);
  }
  for (std::size_t table = 0; table < layouts_.size(); ++table) allocate(table);
  if (open_) open_->list_shards();
  world.synchronize(world.stream());
}

template <class Place>
ShardedTables<Place>::~ShardedTables() {
  last_use_.try_record(side_);
}

template <class Place>
void ShardedTables<Place>::begin_backward_pass(MicroBatch const& batch, int lookups,
                                               StreamRef<Place> stream) {
  if (lookups < 1) throw UsageError("a backward pass has ", lookups, " lookups. Use 1 or more.");
  begin_round(batch, lookups, stream);
}

template <class Place>
CacheReport ShardedTables<Place>::cache_report(std::string_view table) {
  CacheReport own;
  world_.host().together("a cache's report", [&] {
    if (std::ranges::count(tables_.all(), table, &Table::name) == 0)
      throw UsageError("there is no table ", detail::quote(table), ". Give a table's name.");
    for (std::size_t block = 0; block < blocks_.size(); ++block) {
      if (shards()[block].tensor->name == table) own += store_.report(block);
    }
  });
  CacheReport all;
  for (CacheReport const& part : world_.host().all_gather("a cache's report", own)) all += part;
  return all;
}

template <class Place>
IdCounts ShardedTables<Place>::id_counts(std::string_view table) {
  world_.host().agree("the counts of open ids", std::string{table});
  if (auto const index = tables_.find_table(table); !index || !layouts_[*index].is_open)
    throw UsageError("no table with open ids is called ", detail::quote(table), ". Name one.");
  return open_->counts(table);
}

template <class Place>
Scope ShardedTables<Place>::claim(std::span<TensorInfo const* const> tables,
                                  BackwardHook<Place> hook) {
  if (open_) open_->note_claim(tables);
  return blocks_.claim(tables, std::move(hook));
}

template <class Place>
void ShardedTables<Place>::begin_access(StreamRef<Place> stream) {
  status_->require_sound();
  store_.begin_access(stream);
  begin_update(stream);
}

template <class Place>
void ShardedTables<Place>::begin_update(StreamRef<Place> stream) {
  status_->require_sound();
  // The sample below must not change when a cache sends rows home.
  if (status_->access == SourceStatus::Access::none) store_.vacate();
  blocks_.index(world_, side_);
  weighing_.settle();
  hand_to(stream);
  if (status_->access == SourceStatus::Access::none) rows_at_access_ = blocks_.sample_rows();
  status_->access = SourceStatus::Access::open;
}

template <class Place>
void ShardedTables<Place>::end_write(StreamRef<Place> stream) {
  store_.end_write(stream);
  end_update(stream);
}

template <class Place>
void ShardedTables<Place>::end_update(StreamRef<Place> stream) {
  take_from(stream);
  ++weight_version_;
  status_->access = SourceStatus::Access::none;
  if (has_pending_gradients_) status_->spender = SourceStatus::Spender::outside_writer;
}

template <class Place>
void ShardedTables<Place>::clear_gradients(StreamRef<Place> stream) {
  take_from(stream);
  if (open_) open_->end_step();
  blocks_.clear_gradients();
  weighing_.clear();
  has_pending_gradients_ = false;
  status_->forget_gradients();
  ++gradient_version_;
}

template <class Place>
void ShardedTables<Place>::agree() {
  constexpr std::string_view what = "the set-up of embedding tables";
  std::string description;
  std::size_t map_bytes = 0;
  world_.host().together(what, [&] {
    if (plan_.ranks != world_.size()) {
      throw UsageError("the plan is for ", plan_.ranks, " ranks, but the group has ", world_.size(),
                       ". Plan again.");
    }
    if (options_.capacity < 0)
      throw UsageError("the capacity is ", options_.capacity, ". Use 0 or more.");
    auto const matched = detail::match(tables_, plan_);
    description =
        to_string(EmbeddingPlan{plan_.ranks, plan_.tables, plan_.forward, plan_.backward}) +
        detail::concat("capacity ", options_.capacity, "\nseed ", options_.seed, "\ngives_sums ",
                       status_->gives_sums, '\n');
    for (std::size_t t = 0; t < matched.size(); ++t) {
      Table const& table = tables_.all()[t];
      layouts_.push_back(detail::layout_of(table, *matched[t], plan_.ranks));
      store_.require_possible(table, layouts_.back());
      description += detail::concat(
          detail::quote(table.name), " of ", table.rows, " by ", table.width, ' ', table.dtype,
          " with pooling ", static_cast<int>(table.pooling), " for ",
          printable(detail::join(table.features)), table.open_ids ? " with open ids\n" : "\n");
      for (Box const& box : layouts_.back().boxes({}, world_.rank(), plan_.ranks)) {
        weight_bytes_ += std::min(store_.bytes_for(table, layouts_.back(), box), ~weight_bytes_);
        if (table.open_ids)
          map_bytes += static_cast<std::size_t>(layouts_.back().stored_rows() *
                                                detail::id_map_bytes_per_row);
      }
    }
  });
  world_.host().agree(what, description);
  world_.require_memory("the plan's tables", weight_bytes_ + std::min(map_bytes, ~weight_bytes_));
}

template <class Place>
void ShardedTables<Place>::allocate(std::size_t table) {
  Table const& declared = tables_.all()[table];
  detail::TableLayout const& layout = layouts_[table];
  for (std::string const& name : declared.features) {
    std::size_t const feature = tables_.find_feature(name).value_or(0);
    std::size_t held = blocks_.size();
    for (std::size_t block = 0; int const rank : layout.ranks) {
      routes_[static_cast<std::size_t>(rank)].push_back({feature, &layout, block++, held});
      if (rank == world_.rank()) ++held;
    }
  }
  status_->has_homes |= layout.home != TableHome::memory;
  for (Shard const& shard : store_.add(declared, layout, options_.seed)) {
    auto const row_block = static_cast<std::size_t>(shard.box.offsets[0] / layout.block_rows);
    RowShard block{shard, layout.ranks_across(row_block),
                   static_cast<std::size_t>(shard.box.offsets[1] / layout.block_width)};
    if (layout.is_open) open_->add(declared, layout, block);
    blocks_.add(block);
  }
}

template <class Place>
void ShardedTables<Place>::begin_round(MicroBatch const& batch, int lookups,
                                       StreamRef<Place> stream) {
  status_->require_sound();
  status_->require_unspent();
  bool const has_written =
      std::exchange(status_->access, SourceStatus::Access::none) != SourceStatus::Access::none &&
      has_pending_gradients_ && blocks_.sample_rows() != rows_at_access_;
  weighing_.begin_round(batch, lookups, has_written, stream);
  status_->begin_pass();
  ++gradient_version_;
}

template <class Place>
void ShardedTables<Place>::begin_backward(bool has_data, StreamRef<Place> stream) {
  if (blocks_.has_hooks()) status_->require_unscaled(RankStatus::of(world_.lineage()), true);
  if (!weighing_.is_announced()) begin_round({has_data ? 1.0F : 0.0F}, 0, stream);
  imply();
  take_from(stream);
}

template <class Place>
void ShardedTables<Place>::end_backward() {
  weighing_.end_lookup();
  ++gradient_version_;
  has_pending_gradients_ |= blocks_.awaits_steps();
  if (blocks_.has_hooks()) {
    blocks_.call_hooks(world_, weighing_.round_weight(), side_);
    ++weight_version_;
  }
  status_->has_gradients = has_pending_gradients_;
  status_->may_be_scaled |=
      has_pending_gradients_ && RankStatus::of(world_.lineage()).lent_scales > 0;
}

}  // namespace shardlib
