#pragma once

#include <shardlib/embedding/sharded_tables.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <optional>
#include <span>
#include <vector>

namespace shardlib {

/// The tables that have no sparse optimizer, as a `ParameterSource` for a dense one. Make it after
/// the sparse optimizers. Each table gets a whole fp32 gradient, and a step then costs all its
/// rows, so it suits small tables. They must be fp32. It has no parameters if no table is left.
template <class Placed = Cpu>
class DenseTables {
 public:
  using Place = Placed;  ///< That of the tables.

  /// Collective. The tables must outlive it.
  explicit DenseTables(ShardedTables<Place>& tables)
      : tables_{tables}, last_use_{tables.group().stream()} {
    std::vector<TensorInfo const*> left;
    for (std::size_t i = 0; i < tables.shards().size(); ++i) {
      if (tables.is_claimed(i)) continue;
      Shard const& shard = tables.shards()[i];
      if (shard.dtype != DType::float32) {
        throw UsageError("the table ", detail::quote(shard.tensor->name), " holds ", shard.dtype,
                         ", in which a dense optimizer would lose small updates. Make it float32, "
                         "or give it a sparse optimizer.");
      }
      indices_.push_back(i);
      shards_.push_back(shard);
      left.push_back(shard.tensor);
      size_ += detail::round_up(shard.part.size(), detail::block_size);
    }
    gradients_ = detail::FlatStorage<Place>::uneven(group(), size_, DType::float32, Place::memory,
                                                    "the tables' dense gradients");
    for (auto* next = static_cast<float*>(gradients_.data()); Shard const& shard : shards_) {
      parameters_.push_back(
          {shard,
           std::exchange(next, next + detail::round_up(shard.part.size(), detail::block_size))});
    }
    if (!left.empty()) static_cast<void>(claim_.emplace(tables.claim(left, nullptr)));
  }

  /// @{
  /// For `ParameterSource`: the tables that it took, for as long as it lives. Save the tables
  /// themselves, and not this.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }
  /// @}
  /// @{
  /// The tables' own. See `ShardedTables`.
  [[nodiscard]] Group<Place> const& group() const { return tables_.group(); }
  [[nodiscard]] Totals const* totals() const { return tables_.totals(); }
  [[nodiscard]] Index gradient_version() const { return tables_.gradient_version(); }
  [[nodiscard]] bool has_pending_gradients() const { return tables_.has_pending_gradients(); }
  /// @}

  /// Collective. Builds the dense gradients afresh from the touched rows, for work on `stream`.
  /// The host may wait, as in `ShardedTables::begin_access`.
  void begin_access(StreamRef<Place> stream) {
    tables_.begin_access(stream);
    Place::zero(gradients_.data(), detail::bytes_of(size_, DType::float32), stream);
    for (std::size_t i = 0; i < indices_.size(); ++i) {
      auto const [sums, rows, count] = tables_.row_gradient(indices_[i]);
      detail::Loops<Place>::for_each_row(
          stream, count,
          detail::WriteRowSums{sums, static_cast<float*>(parameters_[i].gradient), sums.width,
                               rows});
    }
    last_use_.record(stream);
  }

  /// @{
  /// Collective. Later lookups wait for what is queued on `stream`, and see its writes.
  void end_write(StreamRef<Place> stream) { tables_.end_write(stream); }
  void end_update(StreamRef<Place> stream) { tables_.end_update(stream); }
  /// @}

  /// Collective. Drops the gradients of all the tables, those of sparse optimizers too, once
  /// `stream` has read them.
  void clear_gradients(StreamRef<Place> stream) {
    tables_.clear_gradients(stream);
    last_use_.record(stream);
  }

 private:
  ShardedTables<Place>& tables_;
  /// Among the tables' shards.
  std::vector<std::size_t> indices_;
  std::vector<Shard> shards_;
  std::vector<Parameter> parameters_;
  Index size_ = 0;
  detail::FlatStorage<Place> gradients_;
  std::optional<Scope> claim_;
  detail::LastUse<Place> last_use_;
};

}  // namespace shardlib
