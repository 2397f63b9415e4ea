#pragma once

#include <shardlib/comm/scratch.hpp>
#include <shardlib/kernels/row_update.hpp>
#include <shardlib/optim/step.hpp>
#include <shardlib/tensor/row_source.hpp>

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace shardlib {

/// What every row rule shares. Every rank gives the same.
struct SparseOptions {
  /// The base rate, to which the schedule applies.
  double lr = 0.01;
  /// It reaches only the rows that a step touches, in the way that the rule says.
  double weight_decay = 0;
  /// If set, the optimizer leaves other tables to another one.
  Selector only{};
  /// Update at the end of each backward pass. Nothing is then accumulated, clipped, unscaled or
  /// skipped, and the optimizer takes no part in `step`.
  bool in_backward = false;
};

namespace detail {

/// The report of an update that nothing measured.
struct WriteUnmeasured {
  double weight;
  StepReport* report;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    *report = {report->updates, report->lr, 0, weight, 1, 0, 1, 0, weight == 0};
  }
};

/// All of a sparse optimizer that does not depend on its rule.
template <class Place>
class RowOptimizer : public Optimizer<Place> {
 protected:
  /// One of the source's shards that this optimizer updates.
  struct Held {
    std::size_t index;
    RowShard shard;
    RowGradient gradient{};
    /// If its table's columns are split: this shard's sums of terms, and then all columns'.
    float* term_sums = nullptr;

    [[nodiscard]] TensorInfo const& table() const { return *shard.weights.tensor; }
    [[nodiscard]] bool is_split() const { return !shard.column_ranks.empty(); }
  };

  template <RowSource Source, class Schedule>
  RowOptimizer(Source& source, std::string const& name, SparseOptions const& options,
               Schedule const& schedule, Callback<std::string()> describe_rule)
      : Optimizer<Place>{ParameterRef<Place>{source, {}}},
        gradient_of_{[&source](std::size_t index) { return source.row_gradient(index); }},
        seed_{source.seed()},
        in_backward_{options.in_backward},
        work_{this->keep_object(std::make_shared<Work>())},
        blocks_{this->keep(local_buffer<ExactSum>(source.group(), 1))} {
    constexpr std::string_view what = "the set-up of a sparse optimizer";
    std::string description;
    source.group().host().together(what, [&] {
      std::vector<TensorInfo const*> const tables = select(source.row_shards(), options.only);
      description =
          concat(name, ' ', describe_rule(), " with lr ", options.lr, " and weight_decay ",
                 options.weight_decay, in_backward_ ? ", in backward" : "");
      for (TensorInfo const* const table : tables) description += '\n' + quote(table->name);
      description += this->start(name, tables, {{options.lr, options.weight_decay}}, schedule);
      BackwardHook<Place> hook = [this](StreamRef<Place> stream, double weight) {
        update_now(stream, weight);
      };
      static_cast<void>(claim_.emplace(source.claim(tables, in_backward_ ? hook : nullptr)));
    });
    source.group().host().agree(what, description);
  }

  [[nodiscard]] std::span<Held> held() { return held_; }
  /// The tables', which keys the rounding.
  [[nodiscard]] std::uint64_t seed() const { return seed_; }

  /// Collective. Zeroed fp32 state for each of `held()`, of each element or of each row.
  std::vector<float*> add_state(std::string const& role, bool is_by_row) {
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
    std::vector<Shard> const state = this->mirror(like, DType::float32, Place::memory, role);
    this->list(state, role);
    std::vector<float*> addresses;
    for (Shard const& shard : state) addresses.push_back(static_cast<float*>(shard.data));
    return addresses;
  }

  /// Collective. Has `write_own(Held const&, float*)` give each split shard's sums of terms, and
  /// leaves their sums over all blocks, added in the order of the columns, in `term_sums`.
  void sum_across_columns(Callback<void(Held const&, float*)> write_own, StreamRef<Place> stream) {
    if (std::ranges::none_of(held_, &Held::is_split)) return;
    Group<Place> const& group = this->group();
    Index own_count = 0;
    for (Held const& each : held_) own_count += each.is_split() ? padded_rows(each) : 0;
    float* next = work_.terms.reserve(group, own_count, stream);
    for (Held& each : held_) {
      if (!each.is_split()) continue;
      each.term_sums = std::exchange(next, next + padded_rows(each));
      write_own(each, each.term_sums);
    }
    exchange_terms(stream);
  }

 private:
  struct Work {
    /// A float for each touched row.
    Scratch<float, Place> terms;
    Scratch<float, Place> sent;
    Scratch<float, Place> received;
    TaskTable<NormBlocks, Place> tasks;
    Scratch<std::byte, Place> sum_scratch;
  };

  static Index padded_rows(Held const& each) { return round_up(each.gradient.count, block_size); }

  std::vector<TensorInfo const*> select(std::span<RowShard const> shards, Selector const& only) {
    std::vector<TensorInfo const*> tables;
    for (std::size_t i = 0; i < shards.size(); ++i) {
      TensorInfo const* const table = shards[i].weights.tensor;
      if (only && !only(*table)) continue;
      held_.push_back({i, shards[i]});
      if (tables.empty() || tables.back() != table) tables.push_back(table);
    }
    if (tables.empty())
      throw UsageError("a sparse optimizer's `only` selects no table. Correct it.");
    return tables;
  }

  void fetch_gradients() {
    for (Held& each : held_) each.gradient = gradient_of_(each.index);
  }

  ExactSum const* measure(Norm norm, std::string_view label, StreamRef<Place> stream) override {
    if (in_backward_)
      throw UsageError("this sparse optimizer updates in backward. Leave it out of the step.");
    Group<Place> const& group = this->group();
    fetch_gradients();
    Index count = 0;
    for (Held const& each : held_) count += each.shard.weights.primary ? each.gradient.count : 0;
    float* const terms = work_.terms.reserve(group, count, stream);
    for (float* next = terms; Held const& each : held_) {
      if (!each.shard.weights.primary) continue;
      Loops<Place>::for_each_row(stream, each.gradient.count,
                                 MeasureRows{each.gradient.sums, norm, next});
      next += each.gradient.count;
    }
    sum_rows({{terms}, norm, nullptr, true}, count, stream);
    share_blocks(group, blocks_, norm, label, stream);
    return blocks_;
  }

  /// Each row counts as one block, so the sum is exact across rows.
  void sum_rows(NormBlocks const& rows, Index count, StreamRef<Place> stream) {
    Group<Place> const& group = this->group();
    group.synchronize(stream);
    work_.tasks = {};
    work_.tasks.add(rows, count * block_size);
    work_.tasks.upload(group.stream(), group.allocator());
    group.synchronize(group.stream());
    std::size_t const bytes = Loops<Place>::sum_scratch_bytes(work_.tasks.list());
    std::byte* const scratch = work_.sum_scratch.reserve(group, static_cast<Index>(bytes), stream);
    Loops<Place>::sum_blocks(stream, work_.tasks.list(), blocks_, std::span{scratch, bytes});
  }

  void update_now(StreamRef<Place> stream, double weight) {
    this->begin_access(stream);
    fetch_gradients();
    shardlib::for_each(stream, 1, WriteUnmeasured{weight, this->report()});
    this->advance(stream);
    this->update(stream);
    this->end_write(stream);
  }

  /// Calls `visit(first Held of the table, column)` for each block of each split table that this
  /// rank has a part of.
  template <class Visit>
  void for_each_block(Visit visit) {
    for (std::size_t i = 0; i < held_.size(); ++i) {
      if (i > 0 && &held_[i].table() == &held_[i - 1].table()) continue;
      if (held_[i].gradient.count == 0) continue;
      for (std::size_t column = 0; column < held_[i].shard.column_ranks.size(); ++column)
        visit(i, column);
    }
  }

  /// Each block goes once to every rank that has a block of its table, this one included.
  void exchange_terms(StreamRef<Place> stream) {
    Group<Place> const& group = this->group();
    auto const ranks = static_cast<std::size_t>(group.size());
    std::vector<Index> sends(ranks);
    std::vector<Index> receives(ranks);
    auto const for_each_copy = [&](auto visit) {
      for (Held const& each : held_) {
        std::vector<int> peers = each.shard.column_ranks;
        std::ranges::sort(peers);
        peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
        for (int const peer : peers) visit(each, static_cast<std::size_t>(peer));
      }
    };
    for_each_copy([&](Held const& each, std::size_t peer) { sends[peer] += padded_rows(each); });
    for_each_block([&](std::size_t i, std::size_t column) {
      receives[static_cast<std::size_t>(held_[i].shard.column_ranks[column])] +=
          padded_rows(held_[i]);
    });
    std::vector<Index> send_at = starts_of(sends);
    std::vector<Index> receive_at = starts_of(receives);
    std::span const out{work_.sent.reserve(group, send_at.back(), stream),
                        static_cast<std::size_t>(send_at.back())};
    std::span const in{work_.received.reserve(group, receive_at.back(), stream),
                       static_cast<std::size_t>(receive_at.back())};
    for_each_copy([&](Held const& each, std::size_t peer) {
      Place::copy(out.data() + send_at[peer], each.term_sums,
                  bytes_of(each.gradient.count, DType::float32), stream);
      send_at[peer] += padded_rows(each);
    });
    group.all_to_all(out, sends, in, receives, stream);
    for_each_block([&](std::size_t first, std::size_t column) {
      Index& at = receive_at[static_cast<std::size_t>(held_[first].shard.column_ranks[column])];
      for (std::size_t i = first; i < held_.size() && &held_[i].table() == &held_[first].table();
           ++i) {
        Loops<Place>::for_each_pack(
            stream, held_[i].gradient.count,
            AddWeighted{held_[i].term_sums, column > 0, {in.data() + at}, 1, 1});
      }
      at += padded_rows(held_[first]);
    });
  }

  static std::vector<Index> starts_of(std::vector<Index> const& counts) {
    std::vector<Index> starts{0};
    for (Index const count : counts) starts.push_back(starts.back() + count);
    return starts;
  }

  std::function<RowGradient(std::size_t)> gradient_of_;
  std::uint64_t seed_;
  bool in_backward_;
  Work& work_;
  ExactSum* blocks_;
  std::vector<Held> held_;
  /// The shapes of state that has one number for each row.
  std::deque<TensorInfo> columns_;
  std::optional<Scope> claim_;
};

}  // namespace detail
}  // namespace shardlib
