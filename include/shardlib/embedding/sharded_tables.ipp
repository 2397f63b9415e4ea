#pragma once

#include <shardlib/core/hash.hpp>
#include <shardlib/embedding/gradient_log.hpp>
#include <shardlib/embedding/sharded_tables.hpp>

#include <algorithm>

namespace shardlib {

template <class Place>
struct ShardedTables<Place>::Held {
  detail::GradientLog<Place> log;
  BackwardHook<Place> const* claim = nullptr;
};

template <class Place>
ShardedTables<Place>::ShardedTables(Group<Place> const& world, Tables tables, EmbeddingPlan plan,
                                    TableOptions const& options)
    : world_{world},
      side_{world.side_stream()},
      tables_{std::move(tables)},
      plan_{std::move(plan)},
      options_{options},
      totals_{detail::local_buffer<Totals>(world, 1)},
      last_use_{world.stream()} {
  status_->reports_passes = status_->keeps_replicas_equal = true;
  status_->follows_a_model = true;
  status_->number = world.lineage().number_a_source();
  status_->gives_sums = options.gives_sums.value_or(false);
  agree();
  allocate();
  list_routes();
  world.synchronize(world.stream());
}

template <class Place>
ShardedTables<Place>::~ShardedTables() {
  last_use_.try_record(side_);
}

template <class Place>
std::size_t ShardedTables<Place>::gradient_bytes() const {
  std::size_t bytes = 0;
  for (Held const& held : held_) bytes += held.log.bytes();
  return bytes;
}

template <class Place>
void ShardedTables<Place>::begin_backward_pass(MicroBatch const& batch, int lookups,
                                               StreamRef<Place> stream) {
  if (lookups < 1) throw UsageError("a backward pass has ", lookups, " lookups. Use 1 or more.");
  begin_round(batch, false, stream);
  announced_lookups_ = lookups;
}

template <class Place>
void ShardedTables<Place>::begin_access(StreamRef<Place> stream) {
  status_->require_sound();
  for (Held& held : held_) held.log.index(world_, spare_, side_);
  shardlib::for_each(side_, 1, detail::WriteTotals{sums_, totals_.data()});
  hand_to(stream);
  if (status_->access == SourceStatus::Access::none) rows_at_access_ = sample_rows();
  status_->access = SourceStatus::Access::open;
}

template <class Place>
std::uint64_t ShardedTables<Place>::sample_rows() const {
  std::uint64_t hash = 0;
  for (std::size_t i = 0;
       Place::memory == Memory::host && has_pending_gradients_ && i < held_.size(); ++i) {
    RowGradient const gradient = row_gradient(i);
    std::size_t const bytes = detail::bytes_of(shards_[i].box.sizes[1], shards_[i].dtype);
    for (Index row = 0; row < std::min<Index>(gradient.count, 8); ++row)
      hash = detail::mix(hash, detail::hash_text({static_cast<char const*>(shards_[i].data) +
                                                      gradient.rows[row] * bytes,
                                                  bytes}));
  }
  return hash;
}

template <class Place>
void ShardedTables<Place>::end_write(StreamRef<Place> stream) {
  take_from(stream);
  ++weight_version_;
  status_->access = SourceStatus::Access::none;
  if (has_pending_gradients_) status_->spender = SourceStatus::Spender::outside_writer;
}

template <class Place>
void ShardedTables<Place>::clear_gradients(StreamRef<Place> stream) {
  take_from(stream);
  for (Held& held : held_) held.log.clear();
  sums_ = {};
  weight_beside_ = 0;
  has_pending_gradients_ = false;
  announced_lookups_ = 0;
  status_->forget_gradients();
  ++gradient_version_;
}

template <class Place>
Scope ShardedTables<Place>::claim(std::span<TensorInfo const* const> tables,
                                  BackwardHook<Place> hook) {
  auto const is_wanted = [&](std::size_t i) {
    return std::ranges::count(tables, shards_[i].tensor) > 0;
  };
  for (std::size_t i = 0; i < held_.size(); ++i) {
    if (!is_wanted(i) || !is_claimed(i)) continue;
    throw UsageError("the table ", detail::quote(shards_[i].tensor->name),
                     " already has an optimizer. Give each its own tables with `only`.");
  }
  auto const made = claims_.insert(claims_.end(), std::move(hook));
  for (std::size_t i = 0; i < held_.size(); ++i) {
    if (is_wanted(i)) held_[i].claim = &*made;
  }
  return Scope{[this, made] {
    for_each_of(*made, [](Held& held) {
      held.log.clear();
      held.claim = nullptr;
    });
    claims_.erase(made);
  }};
}

template <class Place>
void ShardedTables<Place>::agree() {
  constexpr std::string_view what = "the set-up of embedding tables";
  std::string description;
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
      description +=
          detail::concat(detail::quote(table.name), " of ", table.rows, " by ", table.width, ' ',
                         table.dtype, " with pooling ", static_cast<int>(table.pooling), " for ",
                         printable(detail::join(table.features)), '\n');
      for (Box const& box : layouts_.back().boxes({}, world_.rank(), plan_.ranks)) {
        weight_bytes_ +=
            std::min<std::size_t>(detail::bytes_of(box.numel(), table.dtype), ~weight_bytes_);
      }
    }
  });
  world_.host().agree(what, description);
  world_.require_memory("the plan's tables", weight_bytes_);
}

template <class Place>
void ShardedTables<Place>::allocate() {
  for (std::size_t t = 0; t < layouts_.size(); ++t) {
    Table const& table = tables_.all()[t];
    detail::TableLayout const& layout = layouts_[t];
    first_shard_.push_back(shards_.size());
    auto const as_its_type = [&](auto zero) { return allocate_as<decltype(zero)>(table, layout); };
    for (Shard const& shard : detail::with_training_type(table.dtype, as_its_type)) {
      shards_.push_back(shard);
      row_shards_.push_back({shard, layout.column_blocks() > 1 ? layout.ranks : std::vector<int>{},
                             static_cast<std::size_t>(shard.box.offsets[1] / layout.block_width)});
      held_.push_back({{shard.box.sizes[0], shard.box.sizes[1]}});
    }
  }
}

template <class Place>
void ShardedTables<Place>::list_routes() {
  routes_.resize(static_cast<std::size_t>(world_.size()));
  for (std::size_t feature = 0; feature < tables_.features().size(); ++feature) {
    std::size_t const table = tables_.features()[feature].table;
    std::size_t shard = first_shard_[table];
    for (std::size_t block = 0; int const rank : layouts_[table].ranks) {
      routes_[static_cast<std::size_t>(rank)].push_back({feature, block++, shard});
      shard += rank == world_.rank() ? 1 : 0;
    }
  }
}

template <class Place>
void ShardedTables<Place>::begin_round(MicroBatch const& batch, bool is_assumed,
                                       StreamRef<Place> stream) {
  status_->require_sound();
  status_->require_unspent();
  if (!options_.gives_sums && world_.lineage().family().summing_models > 0) {
    throw UsageError(
        "a model has gives_sums, so the tables' gradients may be sums too. Set "
        "TableOptions::gives_sums to true if they are, and else to false.");
  }
  bool const has_written =
      std::exchange(status_->access, SourceStatus::Access::none) != SourceStatus::Access::none &&
      has_pending_gradients_ && sample_rows() != rows_at_access_;
  struct Entry {
    float weight, loss, has_written, weight_beside;
  } own{batch.weight, 0, has_written ? 1.0F : 0.0F, world_.lineage().family().announced_weight};
  detail::imply_source(world_, world_, status_->number);
  if (batch.weight != 0 && batch.loss != nullptr)
    detail::read_back(world_, &own.loss, batch.loss, sizeof(float), stream);
  std::vector<Entry> const all = world_.host().all_gather("the weights of micro-batches", own);
  for (Entry const& entry : all) {
    if (is_finite(entry.weight) && entry.weight >= 0) continue;
    throw UsageError("rank ", &entry - all.data(), "'s micro-batch has the weight ", entry.weight,
                     ". Use a finite number, or 0 for no data.");
  }
  if (std::ranges::any_of(all, [](Entry const& entry) { return entry.has_written != 0; }))
    status_->spender = SourceStatus::Spender::outside_writer;
  status_->require_unspent();
  factors_.clear();
  round_weight_ = 0;
  for (Entry const& entry : all) {
    double const weight = entry.weight;
    double const factor =
        factors_.emplace_back(status_->gives_sums && weight != 0 ? 1 : entry.weight);
    round_weight_ += weight;
    if (is_assumed && weight != 0 && entry.weight_beside != 0) {
      if (weight_beside_ == 0) weight_beside_ = entry.weight_beside;
      status_->has_ignored_weights |= entry.weight_beside != weight_beside_;
    }
    sums_ = {sums_.weight + weight, sums_.loss + factor * entry.loss,
             sums_.batches + (weight != 0 ? 1 : 0), sums_.squares + weight * weight,
             sums_.assumed + (is_assumed ? 1 : 0)};
  }
  status_->begin_pass();
  ++gradient_version_;
}

template <class Place>
void ShardedTables<Place>::end_backward() {
  announced_lookups_ = std::max(announced_lookups_ - 1, 0);
  ++gradient_version_;
  for (BackwardHook<Place> const& hook : claims_) {
    has_pending_gradients_ |= !hook;
    if (!hook) continue;
    for_each_of(hook, [&](Held& held) { held.log.index(world_, spare_, side_); });
    hook(side_, round_weight_);
    for_each_of(hook, [](Held& held) { held.log.clear(); });
    ++weight_version_;
  }
  status_->has_gradients = has_pending_gradients_;
  status_->may_be_scaled |= has_pending_gradients_ && world_.lineage().family().lent_scales > 0;
}

template <class Place>
RowGradient ShardedTables<Place>::row_gradient(std::size_t shard) const {
  return held_[shard].log.gradient();
}

template <class Place>
bool ShardedTables<Place>::is_claimed(std::size_t shard) const {
  return held_[shard].claim != nullptr;
}

}  // namespace shardlib
