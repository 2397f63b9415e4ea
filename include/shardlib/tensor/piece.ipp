#pragma once

#include <shardlib/tensor/piece.hpp>

namespace shardlib {

SHARDLIB_BODY Shape row_major_strides(Shape const& sizes) {
  Shape strides = sizes;
  Index stride = sizes.numel() == 0 ? 0 : 1;  // the other extents of an empty array may overflow
  for (int dim = sizes.ndim() - 1; dim >= 0; stride *= sizes[dim--]) strides[dim] = stride;
  return strides;
}

SHARDLIB_BODY Piece Piece::within(Box const& other) const {
  Piece part = *this;
  part.box = detail::intersection(box, other);
  Index skipped = 0;
  for (int dim = 0; dim < strides.ndim(); ++dim) {
    if (part.box.sizes[dim] == 0) return part;
    skipped += (part.box.offsets[dim] - box.offsets[dim]) * strides[dim];
  }
  part.data = detail::advance(data, skipped, dtype);
  return part;
}

SHARDLIB_BODY bool Piece::is_contiguous() const {
  Shape const dense = row_major_strides(box.sizes);
  for (int dim = 0; dim < dense.ndim(); ++dim) {
    if (box.sizes[dim] > 1 && strides[dim] != dense[dim]) return false;
  }
  return true;
}

namespace detail {

SHARDLIB_BODY std::vector<Piece> pieces_of_part(Piece const& first, Range part) {
  std::vector<Piece> pieces;
  void* next = first.data;
  for (Box const& box : boxes_of_part(first.box, part)) {
    pieces.push_back({box, next, first.dtype, first.memory, first.primary});
    pieces.back().may_differ = first.may_differ;
    next = advance(next, box.numel(), first.dtype);
  }
  return pieces;
}

SHARDLIB_BODY Piece zeros_in(Box const& box, DType dtype) {
  static constexpr std::uint64_t zero = 0;
  return {box,  const_cast<std::uint64_t*>(&zero), dtype, Memory::host,
          true, Shape::origin(box.sizes.ndim())};
}

SHARDLIB_BODY std::vector<Piece> pieces_of(std::span<Shard const> shards) {
  std::vector<Piece> pieces;
  for (Shard const& shard : shards) {
    Piece first{shard.box, shard.data, shard.dtype, shard.memory, shard.primary};
    first.may_differ = shard.may_differ;
    for (Piece const& piece : pieces_of_part(first, shard.part)) pieces.push_back(piece);
  }
  return pieces;
}

SHARDLIB_BODY std::vector<Box> boxes_in(std::span<Piece const> pieces) {
  std::vector<Box> boxes;
  boxes.reserve(pieces.size());
  for (Piece const& piece : pieces) boxes.push_back(piece.box);
  return boxes;
}

}  // namespace detail
}  // namespace shardlib
