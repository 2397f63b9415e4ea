#pragma once

#include <shardlib/optim/row_optimizer.hpp>

#include <algorithm>
#include <map>
#include <memory>

namespace shardlib::detail {

template <class Place>
void RowOptimizer<Place>::add_state(std::string const& role, bool is_by_row) {
  std::vector<Shard> like;
  for (std::size_t i = 0; i < held_.size(); ++i) {
    Shard& shard = like.emplace_back(held_[i].shard.weights);
    if (!is_by_row) continue;
    if (i == 0 || shard.tensor != &held_[i - 1].table())
      columns_.push_back({shard.tensor->name, {shard.tensor->shape[0]}});
    shard.tensor = &columns_.back();
    shard.box = {{shard.box.offsets[0]}, {shard.box.sizes[0]}};
    shard.part = {0, shard.part.empty() ? 0 : shard.box.numel()};
    shard.primary = shard.primary && held_[i].shard.column == 0;
  }
  auto const has_home = [&](std::size_t i) { return store_ && store_->has_home(held_[i].index); };
  std::vector<Shard> state = like;
  for (std::size_t i = 0; i < held_.size(); ++i) {
    Index const width = is_by_row ? 1 : held_[i].shard.weights.box.sizes[1];
    state[i].part.end += held_[i].shard.spare_rows * width;
    if (has_home(i)) state[i].part = {};
  }
  state = this->mirror(state, DType::float32, Place::memory, role);
  this->group().host().together("the memory of an optimizer's state", [&] {
    for (std::size_t i = 0; i < held_.size(); ++i) {
      Index const width = is_by_row ? 1 : held_[i].shard.weights.box.sizes[1];
      held_[i].arrays.push_back({state[i].data, width, DType::float32});
      if (store_) ties_.push_back(store_->add_state(held_[i].index, width, state[i].data));
      state[i].part = like[i].part;
      if (has_home(i) || held_[i].shard.is_open()) this->keep_state_in(*store_);
      if (!has_home(i)) continue;
      this->status()->has_homes = true;
      state[i] = like[i];
      state[i].data = ties_.back().get();
      state[i].dtype = DType::float32;
    }
  });
  this->list(state, role);
  for (Held const& each : held_) {
    if (each.shard.is_open()) tie_to_ids(each, role);
  }
}

template <class Place>
void RowOptimizer<Place>::tie_to_ids(Held const& each, std::string const& role) {
  auto const listed = [&](std::string const& name) {
    auto const has_name = [&](Shard const& shard) { return shard.tensor->name == name; };
    auto const found = std::ranges::find_if(this->shards(), has_name);
    return found == this->shards().end() ? nullptr : found->tensor;
  };
  std::string const checksum = each.table().name + ".ids_checksum";
  if (listed(checksum) == nullptr) {
    this->list_scalar(checksum, each.shard.ids_checksum);
    this->status()->ownerships[checksum] = {&each.table()};
  }
  this->status()->inseparable.push_back({listed(each.table().name + '.' + role), listed(checksum)});
}

template <class Place>
void RowOptimizer<Place>::place_rows(StreamRef<Place> stream) {
  for (Held& each : held_) {
    each.places = each.gradient.rows;
    if (store_ == nullptr || !store_->has_home(each.index)) continue;
    auto const [places, arrays] =
        store_->for_writing(each.index, each.gradient.rows, each.gradient.count, stream);
    each.places = places;
    std::ranges::copy(arrays, each.arrays.begin());
  }
}

template <class Place>
void RowOptimizer<Place>::sum_across_columns(Callback<void()> write_own, StreamRef<Place> stream) {
  if (std::ranges::none_of(held_, &Held::is_split)) return;
  Group<Place> const& group = this->group();
  Index own_count = 0;
  for (Held const& each : held_) own_count += each.is_split() ? padded_rows(each) : 0;
  float* next = work_.terms.reserve(group, own_count, stream);
  for (Held& each : held_) {
    if (each.is_split()) each.term_sums = std::exchange(next, next + padded_rows(each));
  }
  write_own();
  exchange_terms(stream);
}

template <class Place>
RowOptimizer<Place>::RowOptimizer(ParameterRef<Place> const& source, std::uint64_t seed,
                                  bool in_backward)
    : Optimizer<Place>{source},
      seed_{seed},
      in_backward_{in_backward},
      work_{this->keep_object(std::make_shared<Work>())},
      blocks_{this->keep(local_buffer<ExactSum>(source.group(), 1))} {}

template <class Place>
void RowOptimizer<Place>::set_up(std::span<RowShard const> shards, RuleInfo rule,
                                 SparseOptions const& options, AnySchedule<Place> const& schedule,
                                 Claim claim) {
  std::vector<TensorToPlan> tables;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    TensorInfo const* const table = shards[i].weights.tensor;
    if (options.only && !options.only(*table)) continue;
    if (tables.empty() || tables.back().tensor != table) tables.push_back({table});
    Shard const& weights = shards[i].weights;
    held_.push_back({i, std::ssize(tables) - 1, shards[i]});
    held_.back().arrays = {{weights.data, weights.box.sizes[1], weights.dtype}};
  }
  find_bands();
  // A table never sits a step out, so it needs no count of its own.
  rule.uses_update = false;
  this->start(rule, tables, {options.lr, options.weight_decay}, options.groups, schedule, [&] {
    if (tables.empty())
      throw UsageError("a sparse optimizer's `only` selects no table. Correct it.");
    if (in_backward_) this->keep_out_of_steps();
    BackwardHook<Place> const hook = [this](StreamRef<Place> stream, double const* weight) {
      update_now(stream, weight);
    };
    static_cast<void>(claim_.emplace(claim(this->tensors, in_backward_ ? hook : nullptr)));
    return in_backward_ ? "updates in backward" : "updates in steps";
  });
  this->require_counted_once(this->source());
}

template <class Place>
std::span<Parameter const> RowOptimizer<Place>::dense_parameters() const {
  throw UsageError(
      "a clipper cannot see a table's gradient by itself, since it is never stored. In a step "
      "with tables, use only `norm`, `clip` and `scale(factor)`, or step the tables apart.");
}

template <class Place>
void RowOptimizer<Place>::fetch_gradients() {
  for (Held& each : held_) each.gradient = gradient_of_(each.index);
}

template <class Place>
ExactSum* RowOptimizer<Place>::measure(Norm norm, StreamRef<Place> stream) {
  if (in_backward_)
    throw UsageError("this sparse optimizer updates in backward. Leave it out of the step.");
  Group<Place> const& group = this->group();
  fetch_gradients();
  Index count = 0;
  for (Held const& each : held_) count += each.shard.weights.primary ? each.gradient.count : 0;
  float* const terms = work_.terms.reserve(group, count, stream);
  for (float* next = terms; Held const& each : held_) {
    if (!each.shard.weights.primary) continue;
    work_.measures.add({each.gradient.sums, norm, next}, each.gradient.count);
    next += each.gradient.count;
  }
  work_.measures.run(group, stream);
  sum_rows({{terms}, norm, nullptr, true}, count, stream);

  return blocks_;
}

template <class Place>
void RowOptimizer<Place>::sum_rows(NormBlocks const& rows, Index count, StreamRef<Place> stream) {
  Group<Place> const& group = this->group();
  work_.sum_task.host.assign(1, {rows, count * block_size, 0});
  TaskList<NormBlocks> const list{work_.sum_task.upload(group, stream), 1, count, nullptr};
  Loops<Place>::sum_blocks(stream, list, blocks_);
}

template <class Place>
void RowOptimizer<Place>::update_now(StreamRef<Place> stream, double const* weight) {
  this->begin_update(stream);
  fetch_gradients();
  shardlib::for_each(stream, 1, WriteUnmeasured{weight, this->report()});
  this->advance(stream);
  this->update(stream);
  this->end_update(stream);
}

template <class Place>
void RowOptimizer<Place>::find_bands() {
  std::map<std::pair<Index, Index>, std::vector<Held const*>> bands;
  for (Held const& each : held_) {
    if (!each.is_split() || each.shard.weights.part.empty()) continue;
    bands[{each.table_number, each.shard.weights.box.offsets[0]}].push_back(&each);
  }
  for (auto& [place, band] : bands) bands_.push_back(std::move(band));
}

template <class Place>
void RowOptimizer<Place>::exchange_terms(StreamRef<Place> stream) {
  Group<Place> const& group = this->group();
  auto const ranks = static_cast<std::size_t>(group.size());
  std::vector<Index> sends(ranks);
  std::vector<Index> receives(ranks);
  auto const for_each_copy = [&](auto visit) {
    for (auto const& band : bands_) {
      std::vector<int> peers = band.front()->shard.column_ranks;
      std::ranges::sort(peers);
      peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
      for (Held const* const each : band) {
        for (int const peer : peers) visit(*each, static_cast<std::size_t>(peer));
      }
    }
  };
  for_each_copy([&](Held const& each, std::size_t peer) { sends[peer] += padded_rows(each); });
  for (auto const& band : bands_) {
    for (int const peer : band.front()->shard.column_ranks)
      receives[static_cast<std::size_t>(peer)] += padded_rows(*band.front());
  }
  std::vector<Index> send_at = starts_of(sends);
  std::vector<Index> receive_at = starts_of(receives);
  std::span const out{work_.sent.reserve(group, send_at.back(), stream),
                      static_cast<std::size_t>(send_at.back())};
  std::span const in{work_.received.reserve(group, receive_at.back(), stream),
                     static_cast<std::size_t>(receive_at.back())};
  std::vector<float const*>& addends = work_.addends.host;
  addends.clear();
  for_each_copy([&](Held const& each, std::size_t /*peer*/) { addends.push_back(each.term_sums); });
  for (auto const& band : bands_) {
    for (int const peer : band.front()->shard.column_ranks) {
      Index& at = receive_at[static_cast<std::size_t>(peer)];
      addends.push_back(in.data() + std::exchange(at, at + padded_rows(*band.front())));
    }
  }
  float const* const* next = work_.addends.upload(group, stream);
  for_each_copy([&](Held const& each, std::size_t peer) {
    work_.additions.add({next++, 1, out.data() + send_at[peer]}, each.gradient.count);
    send_at[peer] += padded_rows(each);
  });
  work_.additions.run(group, stream);
  group.all_to_all(out, sends, in, receives, stream);
  for (auto const& band : bands_) {
    Index const blocks = std::ssize(band.front()->shard.column_ranks);
    for (Held const* const each : band)
      work_.additions.add({next, blocks, each->term_sums}, each->gradient.count);
    next += blocks;
  }
  work_.additions.run(group, stream);
}

template <class Place>
std::vector<Index> RowOptimizer<Place>::starts_of(std::vector<Index> const& counts) {
  std::vector<Index> starts{0};
  for (Index const count : counts) starts.push_back(starts.back() + count);
  return starts;
}

}  // namespace shardlib::detail
