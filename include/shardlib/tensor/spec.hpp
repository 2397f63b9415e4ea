#pragma once

#include <shardlib/core/box.hpp>
#include <shardlib/core/random.hpp>
#include <shardlib/tensor/shard_placement.hpp>

#include <concepts>
#include <optional>
#include <vector>

namespace shardlib {

/// Decides which boxes of a tensor each rank holds. Together the boxes of all ranks hold each
/// element once. A rank may hold several or none, and a box may be empty.
///
/// A spec with replicas also has `bool is_primary(int rank) const`, and then only the boxes of the
/// primary ranks count. One that names devices has a list of `ShardPlacement`s called `placements`.
template <class S>
concept ShardingSpec = requires(S const& spec, Shape const& shape, int rank, int ranks) {
  { spec.boxes(shape, rank, ranks) } -> std::same_as<std::vector<Box>>;
};

namespace detail {

/// Keeps the `index`-th of `count` chunks of one dimension.
void cut(Box& box, int dim, Index count, Index index);

}  // namespace detail

/// Cuts one dimension as `torch.chunk` does: 10 rows in 4 chunks are 3, 3, 3 and 1, and 5 rows are
/// 2, 2, 1 and 0. A scalar is the first chunk.
struct ChunkSpec {
  /// The dimension to cut, counted from the end if negative.
  int dim = 0;
  /// Who holds each chunk. Ranks may repeat. By default, each rank holds one, in order.
  std::vector<ShardPlacement> placements{};

  /// The chunks of `rank`, in order, with the empty ones.
  /// @throws ShapeError if the shape has no such dimension.
  /// @throws UsageError if a placement names no rank of the group.
  [[nodiscard]] std::vector<Box> boxes(Shape const& shape, int rank, int ranks) const;
};

/// What every rank knows about a shard of any rank: all but its memory.
struct ShardMetadata {
  Box box;                   ///< Where it lies in the whole tensor.
  ShardPlacement placement;  ///< Who holds it.
  /// False on a replica.
  bool primary = true;
};

/// Lists every shard.
struct EnumerableSpec {
  /// @throws ShapeError for an empty list, mixed numbers of dimensions, or an overlap.
  explicit EnumerableSpec(std::vector<ShardMetadata> const& shards);

  /// The same, from a braced list.
  EnumerableSpec(std::initializer_list<ShardMetadata> shards)
      : EnumerableSpec{std::vector<ShardMetadata>{shards}} {}

  /// The boxes placed on `rank`, in the order of the list. A tensor checks that they cover it.
  /// @throws UsageError unless each shard has a placement, which names a rank of the group.
  [[nodiscard]] std::vector<Box> boxes(Shape const& /*shape*/, int rank, int ranks) const;

  /// Who holds each shard.
  std::vector<ShardPlacement> placements;

 private:
  static void require_no_overflow(Box const& box);

  std::vector<Box> boxes_;
};

/// Every rank holds the whole tensor.
struct ReplicatedSpec {
  /// One box, the same for every rank.
  [[nodiscard]] static std::vector<Box> boxes(Shape const& shape, int /*rank*/, int /*ranks*/) {
    return {Box::whole(shape)};
  }
  /// Rank 0's copy is the one that counts in a norm and is saved.
  [[nodiscard]] static bool is_primary(int rank) { return rank == 0; }
};

/// Lays the ranks out as a row-major grid. Each axis of the grid cuts a dimension of the tensor or
/// replicates it. Where two cut the same dimension, the later cuts the earlier's chunks.
struct MeshSpec {
  /// In `dims`, an axis that cuts nothing.
  static constexpr std::nullopt_t replicate = std::nullopt;

  Shape mesh;  ///< Ranks along each axis. Along the last, they are consecutive.
  /// For each axis, the dimension that it cuts, counted from the end if negative, or `replicate`.
  std::vector<std::optional<int>> dims;

  /// One box, which may be empty.
  /// @throws ShapeError unless the mesh has `ranks` places, and `dims` an entry that suits the
  /// shape for each axis.
  [[nodiscard]] std::vector<Box> boxes(Shape const& shape, int rank, int ranks) const;

  /// Whether the rank comes first on every axis that replicates.
  [[nodiscard]] bool is_primary(int rank) const;

 private:
  [[nodiscard]] std::optional<int> dim_of(int axis) const {
    return dims[static_cast<std::size_t>(axis)];
  }

  [[nodiscard]] Index coordinate(int rank, int axis) const;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/spec.ipp>
#endif
