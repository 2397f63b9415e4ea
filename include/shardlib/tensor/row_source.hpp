#pragma once

#include <shardlib/core/scope.hpp>
#include <shardlib/kernels/rows.hpp>
#include <shardlib/tensor/row_store.hpp>
#include <shardlib/tensor/shard.hpp>

#include <functional>
#include <span>
#include <vector>

/// @file
/// Where tables, whose gradients touch only some rows, meet their optimizers.

namespace shardlib {

/// A block of a table that this rank holds, or an empty shard of a table that it holds nothing of.
struct RowShard {
  Shard weights;  ///< All of its two-dimensional box, in the placement's memory.
  /// If the table's columns are split, the rank of each block that has these rows, from left to
  /// right. Those blocks must all have the same touched rows, and a rank lists its own in that
  /// order.
  std::vector<int> column_ranks{};
  std::size_t column = 0;  ///< This block's index in `column_ranks`, or 0 if that is empty.

  /// Set if the table has open ids: the id that each row has now, in the placement's memory. Such
  /// rows change hands, so an optimizer must tie its state to them through the source's `RowStore`.
  Index const* ids = nullptr;
  /// Set on every rank if the table has open ids: a number in the placement's memory, which an
  /// optimizer saves and loads with its state. It tells which ids that state belongs to.
  Index* ids_checksum = nullptr;
  /// The rows that follow the box in memory. Gradients reach them too, but no checkpoint shows
  /// them.
  Index spare_rows = 0;

  /// Whether its table has open ids.
  [[nodiscard]] bool is_open() const { return ids_checksum != nullptr; }
  /// The rows in its memory.
  [[nodiscard]] Index stored_rows() const { return weights.box.sizes[0] + spare_rows; }
};

/// The gradient of a `RowShard`: segment i of `sums` belongs to row `rows[i]`. As with a dense
/// gradient, it is the sum over micro-batches of weight times mean. It points into the placement's
/// memory. On a GPU the host has only a bound on the number of touched rows, so the list may end in
/// `no_row`s, whose segments are empty.
struct RowGradient {
  RowSums sums;       ///< A kernel adds a segment up when it needs that row, and stores no sum.
  Index const* rows;  ///< They count from the block's first row, rise, and never repeat.
  Index count;        ///< The number of rows, and so of segments.
};

/// Updates tables at the end of a backward pass, given the sum of all ranks' weights in that pass,
/// in the placement's memory.
template <class Place>
using BackwardHook = std::function<void(StreamRef<Place>, double const* weight)>;

/// A source of tables, which is all that a `SparseOptimizer` needs.
///
/// `row_shards()` has the blocks that `shards()` has, in that order, with a table's blocks side by
/// side. `row_gradient(i)` belongs to block i. It is complete after `begin_access`, and lasts until
/// the next backward pass or `clear_gradients`. `seed()` keys the rounding of 16-bit rows, and is
/// the same on every rank.
///
/// An optimizer calls `claim(tables, hook)` once, and holds the scope for as long as it lives. The
/// source may refuse by throwing, and need keep no gradient of a table that is not claimed. If the
/// hook is set, the optimizer takes no steps. The source then calls the hook on every rank after
/// each backward pass, with those tables' gradients complete, and drops them.
///
/// A source that caches rows also has `row_store()`, which returns a `RowStore<Place>&`.
template <class S>
concept RowSource = GradientSource<S> && requires(S& source, std::size_t block,
                                                  std::span<TensorInfo const* const> tables,
                                                  BackwardHook<typename S::Place> const& hook) {
  { source.row_shards() } -> std::convertible_to<std::span<RowShard const>>;
  { source.row_gradient(block) } -> std::convertible_to<RowGradient>;
  { source.seed() } -> std::convertible_to<std::uint64_t>;
  { source.claim(tables, hook) } -> std::same_as<Scope>;
};

namespace detail {

template <class S>
constexpr bool check_row_source() {
  static_assert(RowSource<S>,
                "shardlib: a row source needs `row_shards()`, `row_gradient(block)`, `seed()` and "
                "`claim(tables, hook)`, beside `Place`, `group()`, `shards()`, `totals()`, "
                "`begin_access`, `end_write`, `end_update` and `clear_gradients`; see "
                "docs/embeddings.md for a model");
  return true;
}

}  // namespace detail
}  // namespace shardlib
