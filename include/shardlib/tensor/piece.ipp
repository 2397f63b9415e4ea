#pragma once

#include <shardlib/tensor/piece.hpp>

namespace shardlib::detail {

SHARDLIB_BODY std::vector<Piece> pieces_of_part(Piece first, Range part, DType dtype) {
  std::vector<Piece> pieces;
  void* next = first.data;
  for (Box const& box : boxes_of_part(first.box, part)) {
    pieces.push_back({box, next, first.memory, first.primary});
    next = advance(next, box.numel(), dtype);
  }
  return pieces;
}

SHARDLIB_BODY std::vector<Piece> pieces_of(std::span<Shard const> shards) {
  std::vector<Piece> pieces;
  for (Shard const& shard : shards) {
    Piece const start{shard.box, shard.data, shard.memory, shard.primary};
    for (Piece const& piece : pieces_of_part(start, shard.part, shard.dtype))
      pieces.push_back(piece);
  }
  return pieces;
}

SHARDLIB_BODY std::vector<Box> boxes_in(std::span<Piece const> pieces) {
  std::vector<Box> boxes;
  for (Piece const& piece : pieces) boxes.push_back(piece.box);
  return boxes;
}

}  // namespace shardlib::detail
