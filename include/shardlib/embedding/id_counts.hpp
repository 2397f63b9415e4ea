#pragma once

#include <shardlib/core/shape.hpp>

namespace shardlib {

/// What has happened to a table with open ids, over all ranks. A lookup counts each of its distinct
/// ids once, however many ranks, features and bags have it. Checkpoints keep the counts.
struct IdCounts {
  Index held = 0;        ///< The ids that have a row now, which are at most the table's `rows`.
  Index hits = 0;        ///< The ids that a lookup for training found.
  Index admissions = 0;  ///< Those that it did not find, and so gave a row.
  Index evictions = 0;   ///< The ids whose rows were given away.
  Index misses = 0;      ///< The ids that a lookup for evaluation did not find.

  /// Compares every count.
  friend bool operator==(IdCounts const&, IdCounts const&) = default;
};

}  // namespace shardlib
