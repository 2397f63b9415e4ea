#pragma once

#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/tensor/row_source.hpp>
#include <shardlib/tensor/sharded_tensor.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <list>
#include <memory>
#include <span>
#include <vector>

namespace shardlib {

/// Every rank gives the same options.
struct TableOptions {
  /// The most ids in one rank's lookup. Memory follows the ids that do come, and not this.
  Index capacity = Index{1} << 24;
  /// With each table's name, it keys the first values and the rounding.
  std::uint64_t seed = 0;
  /// Whether the engine gives a micro-batch's gradients and loss as sums, and not as means. Unset,
  /// they are means, which is refused beside a model that has `gives_sums`.
  std::optional<bool> gives_sums{};
};

namespace detail {

template <class Place>
class Owner;
template <class Place>
class LookupSteps;
struct RowUse;

struct WriteTotals {
  Totals value;
  Totals* totals;
  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const { *totals = value; }
};

/// A block of a feature's table, to which a request goes.
struct Route {
  std::size_t feature;
  std::size_t block;
  /// Its place among the row shards of the rank that holds it. Only that rank knows.
  std::size_t shard;
};

}  // namespace detail

/// Embedding tables that are spread over a group as a plan says. Look ids up with a `Lookup`, and
/// update with a `SparseOptimizer`. It cannot move.
///
/// It is a `ShardSource`, and its shards are the tables under their own names, so a checkpoint
/// loads under any other plan. Its kernels and exchanges run on the group's side stream.
template <class Placed = Cpu>
class ShardedTables {
 public:
  using Place = Placed;  ///< Of the group, the tables and the lookups' outputs.

  /// Collective. Each rank allocates and initialises only its own blocks.
  /// @throws MismatchError if ranks differ in the tables, the plan or the options.
  ShardedTables(Group<Place> const& world, Tables tables, EmbeddingPlan plan,
                TableOptions const& options = {});
  ShardedTables(ShardedTables const&) = delete;
  ShardedTables& operator=(ShardedTables const&) = delete;
  ~ShardedTables();

  /// @{
  /// Its own copies of what it was given, which last as long as it does.
  [[nodiscard]] Tables const& tables() const { return tables_; }
  [[nodiscard]] EmbeddingPlan const& plan() const { return plan_; }
  /// @}

  /// @{
  /// Of this rank's blocks, and of the gradients that it has room for, in the placement's memory.
  [[nodiscard]] std::size_t weight_bytes() const { return weight_bytes_; }
  [[nodiscard]] std::size_t gradient_bytes() const;
  /// @}

  /// Collective. Gives the weight of the micro-batch whose gradients come next, as for a dense
  /// model. Without it, each lookup's backward is a micro-batch of weight 1, or of 0 on a rank with
  /// no data. Give a loss only if the tables' optimizer makes the report, because the host waits
  /// for it.
  void begin_backward_pass(MicroBatch const& batch, StreamRef<Place> stream) {
    begin_backward_pass(batch, 1, stream);
  }

  /// Collective. The same, for a micro-batch that has the backward of so many `lookups`.
  void begin_backward_pass(MicroBatch const& batch, int lookups, StreamRef<Place> stream);

  /// This rank's blocks, table by table. They last as long as the tables. Call `begin_access`
  /// before touching their memory.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  /// The one that it was made on, which it keeps alive.
  [[nodiscard]] Group<Place> const& group() const { return world_; }
  /// In the placement's memory, as of the last `begin_access`.
  [[nodiscard]] Totals const* totals() const { return totals_.data(); }
  /// Changes with each backward, so that a stale norm is refused.
  [[nodiscard]] Index gradient_version() const { return gradient_version_; }
  /// True from a backward that leaves gradients for a step, until `clear_gradients`.
  [[nodiscard]] bool has_pending_gradients() const { return has_pending_gradients_; }
  /// How checkpoints show the tables when the caller names no view. See `FullScope`.
  [[nodiscard]] ViewChoice& view() { return view_; }

  /// Collective. Completes the gradients and the totals, and holds `stream` until they and the
  /// weights are ready. On a GPU the host waits for the side stream if there are new gradients.
  void begin_access(StreamRef<Place> stream);

  /// @{
  /// Collective. Later lookups wait for what is queued on `stream`, and see its writes.
  void end_write(StreamRef<Place> stream);

  void end_update(StreamRef<Place> stream) { end_write(stream); }
  /// @}

  /// Collective. Drops the gradients and the totals, once `stream` has read them.
  void clear_gradients(StreamRef<Place> stream);

  /// What has happened to it, for the optimizers, clippers and checkpoints that work on it.
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return status_; }

  /// `TableOptions::seed`, with which optimizers key their rounding.
  [[nodiscard]] std::uint64_t seed() const { return options_.seed; }
  /// In the order of `shards()`.
  [[nodiscard]] std::span<RowShard const> row_shards() const { return row_shards_; }
  /// Of `row_shards()[shard]`. It is complete after `begin_access`, and lasts until the next
  /// backward or `clear_gradients`.
  [[nodiscard]] RowGradient row_gradient(std::size_t shard) const;

  /// Whether some `claim` has the table of `row_shards()[shard]`.
  [[nodiscard]] bool is_claimed(std::size_t shard) const;

  /// Keeps the gradients of these tables, named by their shards' `tensor`, until the scope ends. It
  /// does not communicate, but every rank must do the same. `hook` may be empty: see `RowSource`.
  /// @throws UsageError if one of them is claimed already.
  Scope claim(std::span<TensorInfo const* const> tables, BackwardHook<Place> hook);

 private:
  friend class detail::LookupSteps<Place>;
  friend class detail::Owner<Place>;

  /// For each row shard.
  struct Held;

  [[nodiscard]] detail::TableLayout const& layout_for(std::size_t feature) const {
    return layouts_[tables_.features()[feature].table];
  }

  [[nodiscard]] bool weighs_nothing() const {
    return announced_lookups_ > 0 && factors_[static_cast<std::size_t>(world_.rank())] == 0;
  }

  void agree();

  template <class T>
  std::span<Shard const> allocate_as(Table const& table, detail::TableLayout const& layout) {
    auto const tensor = std::make_shared<ShardedTensor<T, detail::TableLayout, Place, Place>>(
        world_, layout, Shape{table.rows, table.width}, detail::TableInit::of(table),
        TensorOptions{.name = table.name, .seed = options_.seed});
    tensors_.push_back(tensor);
    return tensor->shards();
  }

  void allocate();

  /// A message to a rank has a request for each of its routes, in this order.
  void list_routes();

  /// Collective. The losses are added in rank order, which is that of the micro-batches.
  void begin_round(MicroBatch const& batch, bool is_assumed, StreamRef<Place> stream);

  /// A hash of some rows that have gradients, which any optimizer changes. It is 0 for a GPU's.
  [[nodiscard]] std::uint64_t sample_rows() const;

  /// Collective. After a lookup has logged its gradients.
  void end_backward();

  template <class Visit>
  void for_each_of(BackwardHook<Place> const& claim, Visit visit) {
    for (Held& held : held_) {
      if (held.claim == &claim) visit(held);
    }
  }

  void hand_to(StreamRef<Place> stream) {
    detail::order_after(stream, side_, handed_over_);  // it uses what the side stream has written
  }

  void take_from(StreamRef<Place> stream) {
    detail::order_after(side_, stream, handed_over_);  // the side stream uses or replaces its work
  }

  Group<Place> world_;
  StreamRef<Place> side_;
  Tables tables_;
  EmbeddingPlan plan_;
  std::uint64_t rows_at_access_ = 0;
  /// A model's, at the first pass of this step that was not announced.
  float weight_beside_ = 0;
  TableOptions options_;
  // By table.
  std::vector<detail::TableLayout> layouts_;
  std::vector<std::shared_ptr<void const>> tensors_;
  std::vector<std::size_t> first_shard_;
  // By row shard.
  std::vector<Shard> shards_;
  std::vector<RowShard> row_shards_;
  std::vector<Held> held_;
  /// By rank.
  std::vector<std::vector<detail::Route>> routes_;
  std::list<BackwardHook<Place>> claims_;
  std::vector<detail::RowUse> spare_;
  std::size_t weight_bytes_ = 0;
  Index weight_version_ = 0;
  Index gradient_version_ = 0;
  bool has_pending_gradients_ = false;
  /// Those that `begin_backward_pass` still covers.
  int announced_lookups_ = 0;
  /// What each rank's gradients are multiplied by in this round, and the sum of their weights.
  std::vector<float> factors_;
  double round_weight_ = 0;
  Totals sums_{};
  Buffer<Totals, Place> totals_;
  ViewChoice view_;
  std::shared_ptr<SourceStatus> status_ = detail::guarded_status();
  typename Place::Event handed_over_;
  detail::LastUse<Place> last_use_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/sharded_tables.ipp>
#endif
