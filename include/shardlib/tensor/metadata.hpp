#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/view.hpp>
#include <shardlib/tensor/spec.hpp>

#include <string>
#include <vector>

namespace shardlib {

/// All that every rank knows about a sharded tensor.
struct TensorMetadata {
  std::string name;    ///< As in its `TensorOptions`.
  Shape shape;         ///< The shape of the whole tensor.
  DType dtype;         ///< The same in every shard.
  Memory memory;       ///< Where each rank keeps its shards.
  bool requires_grad;  ///< As in its `TensorOptions`.
  /// Every shard, rank by rank, and within a rank in the order of its local shards.
  std::vector<ShardMetadata> shards;
};

/// A line of facts, and a drawing of which rank holds what.
std::string to_string(TensorMetadata const& tensor);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/metadata.ipp>
#endif
