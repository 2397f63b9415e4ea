#pragma once

#include <shardlib/core/scope.hpp>
#include <shardlib/kernels/rows.hpp>
#include <shardlib/tensor/shard.hpp>

#include <functional>
#include <vector>

// Where embedding tables meet their optimizers.

namespace shardlib::detail {

/// A box of a table that this rank holds, or an empty shard of a table that it holds nothing of.
struct RowShard {
  Shard weights;  ///< Whole rows of the box, in the placement's memory.
  /// If the table's columns are split: the rank of each block, and which of them this is. All
  /// blocks have the same touched rows.
  std::vector<int> column_ranks{};
  std::size_t column = 0;  ///< An index into `column_ranks`, or 0 if that is empty.
};

/// The gradient of a shard: segment i of `sums` belongs to its row `rows[i]`. The rows rise, and
/// each comes once. All is in the placement's memory.
struct RowGradient {
  RowSums sums;       ///< Not summed yet: a kernel adds a segment up when it needs that row.
  Index const* rows;  ///< Counted from the shard's first row.
  Index count;        ///< Of rows, and so of segments.
};

/// Called once a backward pass has delivered its gradients, with their total weight.
template <class Place>
using BackwardHook = std::function<void(StreamRef<Place>, double weight)>;

/// Tables whose gradients touch some rows only. In all else it is like a `ParameterSource`.
///
/// The rest is private, for `RowOptimizer`. A table has gradients only while the scope of a `claim`
/// lasts. `row_gradient(i)` is that of `row_shards()[i]`, and is complete after `begin_access`. A
/// claim with a hook gets them in the hook instead, on its stream, and they are then dropped.
template <class S>
concept RowSource = ShardSource<S> && requires(S& source) {
  source.tables();
  { source.totals() } -> std::convertible_to<Totals const*>;
};

template <class Place>
class RowOptimizer;

}  // namespace shardlib::detail
