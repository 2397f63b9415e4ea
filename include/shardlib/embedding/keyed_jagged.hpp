#pragma once

#include <shardlib/core/shape.hpp>

#include <span>
#include <string>

namespace shardlib {

/// One rank's micro-batch of ids: for each key, a bag for each sample. With no keys, the rank has
/// no data. Ranks may differ in their number of samples.
///
/// Each of `lengths`, `ids`, `weights` and `offsets` is in the host's memory or the placement's.
struct KeyedJagged {
  /// Every feature, in any order.
  std::span<std::string const> keys{};
  /// The number of ids in each bag, key by key. Give these or the `offsets`.
  std::span<Index const> lengths{};
  /// The ids of all bags, end to end.
  std::span<Index const> ids{};
  /// Optional. A number for each id, by which that id's row is multiplied.
  std::span<float const> weights{};
  /// Where each bag starts, and then the number of ids.
  std::span<Index const> offsets{};
  /// Optional, in host memory. The number of bags of each key, if keys differ in that.
  std::span<Index const> batch_sizes{};
};

}  // namespace shardlib
