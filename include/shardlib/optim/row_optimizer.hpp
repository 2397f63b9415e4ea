#pragma once

#include <shardlib/core/random.hpp>
#include <shardlib/kernels/row_update.hpp>
#include <shardlib/optim/step.hpp>
#include <shardlib/tensor/launches.hpp>
#include <shardlib/tensor/row_source.hpp>
#include <shardlib/tensor/scratch.hpp>

#include <deque>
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
  /// Tables with a rate or a decay of their own.
  std::vector<ParameterGroup> groups{};
};

namespace detail {

/// The report of an update that nothing measured.
struct WriteUnmeasured {
  double const* weight;
  StepReport* report;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    *report = {report->updates, report->lr, 0, *weight, 1, 0, 1, 0, *weight == 0, StepFault::none};
  }
};

/// Adds some arrays element by element, in their order.
struct AddArrays {
  float const* const* arrays;
  Index count;
  float* sums;

  SHARDLIB_INLINE void operator()(Index i) const {
    float sum = arrays[0][i];
    for (Index k = 1; k < count; ++k) sum = ieee::add(sum, arrays[k][i]);
    sums[i] = sum;
  }
};

/// All of a sparse optimizer that does not depend on its rule.
template <class Place>
class RowOptimizer : public Optimizer<Place> {
 protected:
  /// One of the source's shards that this optimizer updates.
  struct Held {
    /// Its place among the source's shards, and its table's among this optimizer's.
    std::size_t index;
    Index table_number;
    RowShard shard;
    RowGradient gradient{};
    /// If its table's columns are split: this shard's sums of terms, and then all columns'.
    float* term_sums = nullptr;
    /// The weights and then each kind of state, with the touched rows' places in them.
    std::vector<RowArray> arrays{};
    Index const* places = nullptr;

    [[nodiscard]] TensorInfo const& table() const { return *shard.weights.tensor; }
    [[nodiscard]] bool is_split() const { return !shard.column_ranks.empty(); }
  };

  template <class Source, bool = check_row_source<Source>()>
  RowOptimizer(Source& source, RuleInfo const& rule, SparseOptions const& options,
               AnySchedule<Place> const& schedule)
      : RowOptimizer{ParameterRef<Place>{source}, source.seed(), options.in_backward} {
    gradient_of_ = [&source](std::size_t index) { return source.row_gradient(index); };
    if constexpr (requires { source.row_store(); }) store_ = &source.row_store();
    auto const claim = [&](std::span<TensorInfo const* const> tables,
                           BackwardHook<Place> const& hook) { return source.claim(tables, hook); };
    set_up(source.row_shards(), rule, options, schedule, claim);
  }

  [[nodiscard]] std::span<Held> held() { return held_; }
  /// The tables' seed, which keys the rounding.
  [[nodiscard]] std::uint64_t seed() const { return seed_; }

  /// Collective. Zeroed fp32 state for each of `held()`, of each element or of each row.
  void add_state(std::string const& role, bool is_by_row);
  /// Brings the touched rows to where kernels on `stream` reach them, and notes where that is.
  void place_rows(StreamRef<Place> stream);
  /// Collective. Has `write_own` fill the `term_sums` of each split shard, and then replaces those
  /// by their sums over all blocks, added in the order of the columns.
  void sum_across_columns(Callback<void()> write_own, StreamRef<Place> stream);

 private:
  using Claim = Callback<Scope(std::span<TensorInfo const* const>, BackwardHook<Place> const&)>;

  RowOptimizer(ParameterRef<Place> const& source, std::uint64_t seed, bool in_backward);

  /// Collective.
  void set_up(std::span<RowShard const> shards, RuleInfo rule, SparseOptions const& options,
              AnySchedule<Place> const& schedule, Claim claim);

  struct Work {
    /// A float for each touched row.
    Scratch<float, Place> terms;
    Scratch<float, Place> sent;
    Scratch<float, Place> received;
    Mirror<float const*, Place> addends;
    Launches<AddArrays, Place> additions;
    Launches<MeasureRows, Place> measures;
    Mirror<Task<NormBlocks>, Place> sum_task;
  };

  static Index padded_rows(Held const& each) { return round_up(each.gradient.count, block_size); }

  /// Lists which ids an open table's state belongs to, and keeps that with the state.
  void tie_to_ids(Held const& each, std::string const& role);
  void fetch_gradients();
  ExactSum* measure(Norm norm, StreamRef<Place> stream) override;
  [[nodiscard]] std::span<Parameter const> dense_parameters() const override;

  /// Each row counts as one block, so the sum is exact across rows.
  void sum_rows(NormBlocks const& rows, Index count, StreamRef<Place> stream);
  void update_now(StreamRef<Place> stream, double const* weight);

  /// Fills `bands_` from `held_`.
  void find_bands();
  /// Each block goes once to every rank that has a block of the same rows, this one included.
  void exchange_terms(StreamRef<Place> stream);
  static std::vector<Index> starts_of(std::vector<Index> const& counts);

  std::function<RowGradient(std::size_t)> gradient_of_;
  /// Null if the source has none.
  RowStore<Place>* store_ = nullptr;
  std::uint64_t seed_;
  bool in_backward_;
  Work& work_;
  ExactSum* blocks_;
  std::vector<Held> held_;
  /// A band is the split shards that have the same rows of one table, from left to right. All ranks
  /// order their bands alike, by table and first row.
  std::vector<std::vector<Held const*>> bands_;
  /// The shapes of state that has one number for each row.
  std::deque<TensorInfo> columns_;
  std::optional<Scope> claim_;
  /// They tie the state to the store's rows.
  std::vector<std::shared_ptr<void>> ties_;
};

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/optim/row_optimizer.ipp>
#endif
