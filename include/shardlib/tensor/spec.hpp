#pragma once

#include <shardlib/core/box_index.hpp>
#include <shardlib/tensor/shard_placement.hpp>

#include <concepts>
#include <numeric>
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
inline void cut(Box& box, int dim, Index count, Index index) {
  int const ndim = box.sizes.ndim();
  if (dim < -ndim || dim >= ndim) {
    throw ShapeError("cannot cut dimension ", dim, " of a tensor of ", ndim, " dimensions. ",
                     ndim == 0 ? "Use ReplicatedSpec for a scalar."
                               : concat("Use one from ", -ndim, " to ", ndim - 1, '.'));
  }
  if (dim < 0) dim += ndim;
  Range const own = chunk(box.sizes[dim], ceil_div(box.sizes[dim], count), index);
  box.offsets[dim] += own.begin;
  box.sizes[dim] = own.size();
}

}  // namespace detail

/// Cuts one dimension as `torch.chunk` does: 10 rows in 4 chunks are 3, 3, 3 and 1, and 5 rows are
/// 2, 2, 1 and 0. A scalar is the first chunk.
struct ChunkSpec {
  /// Counted from the end if negative.
  int dim = 0;
  /// One for each chunk; they may repeat. By default, each rank in order.
  std::vector<ShardPlacement> placements{};

  /// The chunks of `rank`, in order, with the empty ones.
  /// @throws ShapeError if the shape has no such dimension.
  /// @throws UsageError if a placement names no rank of the group.
  [[nodiscard]] std::vector<Box> boxes(Shape const& shape, int rank, int ranks) const {
    Index const count = placements.empty() ? ranks : std::ssize(placements);
    std::vector<Box> own;
    auto const add = [&](Index index) {
      bool const is_scalar = shape.ndim() == 0 && dim == 0;
      if (is_scalar && index > 0) return;
      own.push_back(Box::whole(shape));
      if (!is_scalar) detail::cut(own.back(), dim, count, index);
    };
    if (placements.empty()) add(rank);
    for (std::size_t i = 0; i < placements.size(); ++i) {
      if (detail::owner_of(placements[i], ranks) == rank) add(static_cast<Index>(i));
    }
    return own;
  }
};

/// What every rank knows about one shard.
struct ShardMetadata {
  Box box;                   ///< Where it lies in the whole tensor.
  ShardPlacement placement;  ///< Who holds it.
  /// False on a replica.
  bool primary = true;
};

/// Lists every shard.
struct EnumerableSpec {
  /// @throws ShapeError for an empty list, mixed numbers of dimensions, or an overlap.
  explicit EnumerableSpec(std::vector<ShardMetadata> const& shards) {
    if (shards.empty()) throw ShapeError("an EnumerableSpec has no shard. Give it at least one.");
    for (ShardMetadata const& shard : shards) {
      int const ndim = shards[0].box.offsets.ndim();
      if (shard.box.offsets.ndim() != ndim || shard.box.sizes.ndim() != ndim) {
        throw ShapeError("the shard ", shard.box, " needs ", ndim, " sizes and ", ndim,
                         " offsets, as many as the first shard has offsets.");
      }
      if (!shard.primary) throw UsageError("an EnumerableSpec has no replicas. Use a MeshSpec.");
      boxes_.push_back(shard.box);
      placements.push_back(shard.placement);
      require_no_overflow(shard.box);
    }
    if (auto const both = detail::BoxIndex{boxes_}.find_overlap()) {
      throw ShapeError("the shards ", boxes_[both->first], " on ", placements[both->first], " and ",
                       boxes_[both->second], " on ", placements[both->second],
                       " overlap. Give each element to one shard.");
    }
  }

  /// The same, from a braced list.
  EnumerableSpec(std::initializer_list<ShardMetadata> shards)
      : EnumerableSpec{std::vector<ShardMetadata>{shards}} {}

  /// Those placed on `rank`, in the order of the list. A tensor checks that they cover it.
  /// @throws UsageError unless each shard has a placement, which names a rank of the group.
  [[nodiscard]] std::vector<Box> boxes(Shape const& /*shape*/, int rank, int ranks) const {
    if (placements.size() != boxes_.size()) {
      throw UsageError("an EnumerableSpec of ", boxes_.size(), " shards has ", placements.size(),
                       " placements. Give one for each.");
    }
    std::vector<Box> own;
    for (std::size_t i = 0; i < boxes_.size(); ++i) {
      if (detail::owner_of(placements[i], ranks) == rank) own.push_back(boxes_[i]);
    }
    return own;
  }

  /// One for each shard.
  std::vector<ShardPlacement> placements;

 private:
  static void require_no_overflow(Box const& box) {
    Shape largest = box.sizes;
    for (int dim = 0; dim < largest.ndim(); ++dim) largest[dim] = Shape::max_elements;
    if (box.fits_in(largest)) return;
    throw ShapeError("the shard ", box, " must lie between 0 and 2^59 in each dimension.");
  }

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
  [[nodiscard]] std::vector<Box> boxes(Shape const& shape, int rank, int ranks) const {
    if (mesh.numel() != ranks || std::ssize(dims) != mesh.ndim()) {
      throw ShapeError("the mesh ", mesh, " with ", dims.size(), " dims does not fit. Give it ",
                       ranks, " places, one for each rank, and a dim for each of its axes.");
    }
    Box box = Box::whole(shape);
    for (int axis = 0; axis < mesh.ndim(); ++axis) {
      if (auto const dim = dim_of(axis)) detail::cut(box, *dim, mesh[axis], coordinate(rank, axis));
    }
    return {box};
  }

  /// Whether the rank comes first on every axis that replicates.
  [[nodiscard]] bool is_primary(int rank) const {
    for (int axis = 0; axis < mesh.ndim(); ++axis) {
      if (!dim_of(axis) && coordinate(rank, axis) != 0) return false;
    }
    return true;
  }

 private:
  [[nodiscard]] std::optional<int> dim_of(int axis) const {
    return dims[static_cast<std::size_t>(axis)];
  }

  [[nodiscard]] Index coordinate(Index rank, int axis) const {
    for (int inner = mesh.ndim() - 1; inner > axis; --inner) rank /= mesh[inner];
    return rank % mesh[axis];
  }
};

namespace detail {

/// Cuts a 1-D tensor into runs of the given lengths, one for each rank.
struct LengthsSpec {
  std::vector<Index> lengths;

  [[nodiscard]] Shape shape() const { return {before(std::ssize(lengths))}; }

  [[nodiscard]] std::vector<Box> boxes(Shape const& /*shape*/, int rank, int /*ranks*/) const {
    return {Box{{before(rank)}, {lengths.at(static_cast<std::size_t>(rank))}}};
  }

 private:
  [[nodiscard]] Index before(std::ptrdiff_t rank) const {
    return std::accumulate(lengths.begin(), lengths.begin() + rank, Index{0});
  }
};

}  // namespace detail
}  // namespace shardlib
