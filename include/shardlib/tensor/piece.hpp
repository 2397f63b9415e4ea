#pragma once

#include <shardlib/core/box_geometry.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// The steps, in elements, between neighbours along each dimension of a row-major array.
Shape row_major_strides(Shape const& sizes);

/// A whole box of a tensor, and where its elements lie in memory. Values are moved and stored by
/// pieces, because a shard may begin and end in mid-row, and so make up several.
struct Piece {
  Box box;                       ///< Where it lies in the tensor.
  void* data;                    ///< The element at the box's corner.
  DType dtype;                   ///< The type of the elements in memory.
  Memory memory = Memory::host;  ///< Where `data` is.
  bool primary = true;           ///< False on a replica.
  /// The steps between neighbours along each dimension, in elements. Other strides than the
  /// row-major ones show part of a wider array, or a transposed one. A stride of zero repeats a
  /// value, and suits only a piece that is read.
  Shape strides = row_major_strides(box.sizes);
  bool may_differ = false;  ///< Its replicas need not be equal, so only the primary is read.

  /// The part of it that lies in `other`, over the same memory. That may be empty.
  [[nodiscard]] Piece within(Box const& other) const;
  /// Whether its elements follow each other in memory, in row-major order.
  [[nodiscard]] bool is_contiguous() const;
};

/// A tensor, and what this rank holds of it.
struct HeldTensor {
  std::string name;             ///< What matches it with a tensor at the other end of a transfer.
  Shape shape;                  ///< The shape of the whole tensor.
  DType dtype;                  ///< The dtype of every piece, on every rank.
  std::vector<Piece> pieces{};  ///< There may be none.
  std::vector<std::string> aliases{};  ///< Its other names.
  /// Boxes that no rank holds. A source offers zeros for them, and a destination passes them over.
  /// One rank lists each.
  std::vector<Box> zeros{};
};

namespace detail {

/// The row-major elements `part` of a box, as pieces that are not empty. They lie end to end, from
/// `first.data`.
std::vector<Piece> pieces_of_part(Piece const& first, Range part);

/// A piece that reads as zeros. It is on the host, and takes no memory.
Piece zeros_in(Box const& box, DType dtype);

/// The elements from a piece's first to the end of its last, gaps included.
/// @pre It is not empty.
Index reach_of(Piece const& piece);

/// Cuts the shards of one tensor into pieces. Those that share an allocation make few, however many
/// they are: rows that lie a constant distance apart become one piece, with strides.
std::vector<Piece> pieces_of(std::span<Shard const> shards);
std::vector<Box> boxes_in(std::span<Piece const> pieces);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/piece.ipp>
#endif
