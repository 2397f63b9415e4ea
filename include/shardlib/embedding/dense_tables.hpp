#pragma once

#include <shardlib/embedding/sharded_tables.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <optional>
#include <span>
#include <vector>

namespace shardlib {

/// The tables that have no sparse optimizer, as a `ParameterSource` for a dense one. Make it after
/// the sparse optimizers. Each table gets a whole fp32 gradient, and a step then costs all its
/// rows, so it suits small tables. bf16 and fp16 rows are rounded stochastically. It has no
/// parameters if no table is left.
template <class Placed = Cpu>
class DenseTables {
 public:
  using Place = Placed;  ///< The tables' placement.

  /// Collective. The tables must outlive it.
  explicit DenseTables(ShardedTables<Place>& tables);

  /// @{
  /// For `ParameterSource`: the tables that it took, for as long as it lives. Save the tables
  /// themselves, and not this.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }
  /// @}
  /// @{
  /// These return what the `ShardedTables` do.
  [[nodiscard]] Group<Place> const& group() const { return tables_.group(); }
  [[nodiscard]] Totals const* totals() const { return tables_.totals(); }
  [[nodiscard]] Index gradient_version() const { return tables_.gradient_version(); }
  [[nodiscard]] bool has_pending_gradients() const { return tables_.has_pending_gradients(); }
  /// @}

  /// Collective. Builds the dense gradients from the touched rows, if those have changed, for work
  /// on `stream`.
  void begin_access(StreamRef<Place> stream);

  /// @{
  /// Collective. Later lookups wait for what is queued on `stream`, and see its writes.
  void end_write(StreamRef<Place> stream) { tables_.end_update(stream); }
  void end_update(StreamRef<Place> stream) {
    tables_.end_update(stream);
    last_use_.record(stream);
  }
  /// @}

  /// Collective. Drops the gradients of all the tables, those of sparse optimizers too, once
  /// `stream` has read them.
  void clear_gradients(StreamRef<Place> stream);

  /// What has happened to it, for the optimizers, clippers and checkpoints that work on it.
  [[nodiscard]] std::shared_ptr<SourceStatus> const& status() const { return tables_.status(); }

 private:
  ShardedTables<Place>& tables_;
  /// The tables' `gradient_version` when the dense gradients were last built.
  std::optional<Index> built_version_;
  /// The index of each of `shards_` among the tables' blocks.
  std::vector<std::size_t> indices_;
  std::vector<Shard> shards_;
  std::vector<Parameter> parameters_;
  Index size_ = 0;  ///< The floats of `gradients_`.
  detail::FlatStorage<Place> gradients_;
  std::optional<Scope> claim_;
  detail::LastUse<Place> last_use_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/embedding/dense_tables.ipp>
#endif
