#pragma once

#include <shardlib/core/box.hpp>

#include <concepts>
#include <numeric>
#include <vector>

namespace shardlib {

/// Decides which boxes of a tensor each rank holds. The boxes of all ranks never overlap, and
/// together they cover the tensor. A rank may hold none, and a box may be empty.
template <class S>
concept ShardingSpec = requires(S const& spec, Shape const& shape, int rank, int ranks) {
  { spec.boxes(shape, rank, ranks) } -> std::same_as<std::vector<Box>>;
};

/// Cuts one dimension as `torch.chunk` does: 10 rows over 4 ranks are 3, 3, 3 and 1, and 5 rows are
/// 2, 2, 1 and 0. A scalar lives on rank 0.
struct ChunkSpec {
  /// Counted from the end if negative.
  int dim = 0;

  [[nodiscard]] std::vector<Box> boxes(Shape const& shape, int rank, int ranks) const {
    Box box = Box::whole(shape);
    int const ndim = shape.ndim();
    if (ndim == 0 && dim == 0) return rank == 0 ? std::vector{box} : std::vector<Box>{};
    if (dim < -ndim || dim >= ndim) {
      throw ShapeError("ChunkSpec cannot cut dimension ", dim, " of the shape ", shape,
                       ". Use one from ", -ndim, " to ", std::max(ndim - 1, 0), '.');
    }
    int const cut = dim < 0 ? dim + ndim : dim;
    Range const own = detail::chunk(shape[cut], detail::ceil_div<Index>(shape[cut], ranks), rank);
    box.offsets[cut] = own.begin;
    box.sizes[cut] = own.size();
    return {box};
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
