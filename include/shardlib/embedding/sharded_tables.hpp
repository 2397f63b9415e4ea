#pragma once

#include <shardlib/embedding/block_store.hpp>
#include <shardlib/embedding/held_blocks.hpp>
#include <shardlib/embedding/id_counts.hpp>
#include <shardlib/embedding/table_layout.hpp>
#include <shardlib/embedding/weighing.hpp>
#include <shardlib/tensor/row_source.hpp>
#include <shardlib/tensor/source_status.hpp>

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

namespace shardlib {
namespace detail {

template <class Place>
class OpenTables;

}  // namespace detail

/// Every rank gives the same options.
struct TableOptions {
  /// The most ids in one rank's lookup. Memory follows the ids that do come, and not this.
  Index capacity = Index{1} << 24;
  /// With each table's name, it keys the first values and the rounding.
  std::uint64_t seed = 0;
  /// Whether the engine gives a micro-batch's gradients and loss as sums, and not as means. Unset,
  /// they are means, which is refused beside a model that has `gives_sums`.
  std::optional<bool> gives_sums{};
  /// Where the tables whose home is `TableHome::file` have their files, which have no names and
  /// end with the process. It is made if it is missing, and ranks may differ in it.
  std::filesystem::path folder{};
};

/// Embedding tables that are spread over a group as a plan says. Look ids up with a `Lookup`, and
/// update with a `SparseOptimizer`. It cannot move.
///
/// It is a `RowSource`, and its shards are the tables under their own names, so a checkpoint
/// loads under any other plan. Its kernels and exchanges run on the group's side stream.
template <class Placed = Cpu>
class ShardedTables {
 public:
  using Place = Placed;  ///< Where the group, the tables and the lookups' outputs are.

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
  /// The bytes of this rank's blocks, or of their caches as planned, and of the room that it has
  /// made for their gradients.
  [[nodiscard]] std::size_t weight_bytes() const { return weight_bytes_; }
  [[nodiscard]] std::size_t gradient_bytes() const { return blocks_.gradient_bytes(); }
  /// @}

  /// Collective. What the caches of a table have done, or zeros if its home is `memory`. On a GPU
  /// the host waits for the side stream.
  /// @throws UsageError if there is no such table.
  [[nodiscard]] CacheReport cache_report(std::string_view table);

  /// Collective. What has happened to a table with open ids. The host waits for the side stream.
  /// @throws UsageError if there is no such table.
  [[nodiscard]] IdCounts id_counts(std::string_view table);

  /// Collective. Gives the weight of the micro-batch whose gradients come next, as for a dense
  /// model. Without it, each lookup's backward is a micro-batch of weight 1, or of 0 on a rank with
  /// no data. The host does not wait.
  /// @throws UsageError on every rank if any gives a weight that is negative or not finite. On a
  /// GPU the next `send_ids` throws instead, and a step of these gradients applies nothing.
  void begin_backward_pass(MicroBatch const& batch, StreamRef<Place> stream) {
    begin_backward_pass(batch, 1, stream);
  }

  /// Collective. The same, for a micro-batch that has the backward of so many `lookups`.
  void begin_backward_pass(MicroBatch const& batch, int lookups, StreamRef<Place> stream);

  /// This rank's blocks, table by table, and then the ids and counts of any open tables. They last
  /// as long as the tables. Call `begin_access` before touching their memory.
  [[nodiscard]] std::span<Shard const> shards() const { return blocks_.shards(); }
  /// The group that it was made on, which it keeps alive.
  [[nodiscard]] Group<Place> const& group() const { return world_; }
  /// The micro-batches' sums, in the placement's memory. Read them after `begin_access`.
  [[nodiscard]] Totals const* totals() const { return weighing_.totals(); }
  /// Changes with each backward, so that a stale norm is refused.
  [[nodiscard]] Index gradient_version() const { return gradient_version_; }
  /// True from a backward that leaves gradients for a step, until `clear_gradients`.
  [[nodiscard]] bool has_pending_gradients() const { return has_pending_gradients_; }
  /// How checkpoints show the tables when the caller names no view. See `FullScope`.
  [[nodiscard]] ViewChoice& view() { return view_; }

  /// Collective. Completes the gradients and the totals, and holds `stream` until they and the
  /// weights are ready. Cached rows go home, since that is where the shards point. With open ids
  /// the host waits, and the next lookup changes the shards after the work on its own stream.
  void begin_access(StreamRef<Place> stream);
  /// Collective. The same for a step, which works on the cached rows.
  void begin_update(StreamRef<Place> stream);

  /// @{
  /// Collective. Later lookups wait for what is queued on `stream`, and see its writes.
  void end_write(StreamRef<Place> stream);
  void end_update(StreamRef<Place> stream);
  /// @}

  /// Collective. Drops the gradients and the totals, once `stream` has read them.
  void clear_gradients(StreamRef<Place> stream);

  /// What has happened to it, for the optimizers, clippers and checkpoints that work on it.
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return status_; }

  /// @{
  /// For optimizers, as `RowSource` says. The seed is that of the options.
  [[nodiscard]] std::uint64_t seed() const { return options_.seed; }
  [[nodiscard]] std::span<RowShard const> row_shards() const { return blocks_.row_shards(); }
  [[nodiscard]] RowStore<Place>& row_store() { return store_; }
  [[nodiscard]] RowGradient row_gradient(std::size_t block) const {
    return blocks_.gradient(block);
  }
  /// @}

  /// The number of a block's touched rows, of which on a GPU `row_gradient` has only a bound. Call
  /// it after `begin_access`. The host waits for the side stream.
  [[nodiscard]] Index count_touched_rows(std::size_t block) const {
    return blocks_.count_touched(world_, block, side_);
  }

  /// Keeps the gradients of these tables, named by their shards' `tensor`, until the scope ends. It
  /// does not communicate, but every rank must do the same. `hook` may be empty: see `RowSource`.
  /// @throws UsageError if one of them is claimed already.
  Scope claim(std::span<TensorInfo const* const> tables, BackwardHook<Place> hook);
  /// Whether some `claim` has the table of `row_shards()[block]`.
  [[nodiscard]] bool is_claimed(std::size_t block) const { return blocks_.is_claimed(block); }

 private:
  template <class>
  friend class Lookup;

  /// Collective. Checks the plan and the memory, and that all ranks were given the same.
  void agree();
  /// Collective. Makes this rank's blocks of a table, and the routes to every rank's.
  void allocate(std::size_t table);

  /// Collective. See `Weighing::begin_round`.
  void begin_round(MicroBatch const& batch, int lookups, StreamRef<Place> stream);

  /// Collective. A lookup calls these before it sends its gradients, and after it has logged them.
  /// @{
  void begin_backward(bool has_data, StreamRef<Place> stream);
  void end_backward();
  /// @}

  /// Comes before each collective call, to keep it apart from those of other sources.
  void imply() const { detail::imply_source(world_, world_, status_->number); }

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
  TableOptions options_;
  std::vector<detail::TableLayout> layouts_;
  /// For each rank, the routes to its blocks. A message to it has their requests in this order.
  std::vector<std::vector<detail::Route>> routes_;
  detail::BlockStore<Place> store_;
  detail::HeldBlocks<Place> blocks_;
  /// Null unless some table has open ids.
  std::unique_ptr<detail::OpenTables<Place>> open_;
  std::size_t weight_bytes_ = 0;
  /// It changes with the weights, so that a lookup reads stale rows again.
  Index weight_version_ = 0;
  Index gradient_version_ = 0;
  bool has_pending_gradients_ = false;
  /// A sample of the rows at `begin_access`, which shows up a write that is never ended.
  std::uint64_t rows_at_access_ = 0;
  ViewChoice view_;
  std::shared_ptr<SourceStatus> status_ = detail::guarded_status();
  detail::Weighing<Place> weighing_;
  typename Place::Event handed_over_;
  detail::LastUse<Place> last_use_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/sharded_tables.ipp>
#endif
