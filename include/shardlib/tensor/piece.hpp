#pragma once

#include <shardlib/core/box_geometry.hpp>
#include <shardlib/device/placement.hpp>
#include <shardlib/tensor/shard.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// A whole box of a tensor, contiguous in memory. Values are copied and stored by pieces, because
/// a shard may begin and end in mid-row, and so make up several.
struct Piece {
  Box box;
  void* data = nullptr;
  Memory memory = Memory::host;
  bool primary = true;
};

/// The row-major elements `part` of a box, as pieces that are not empty. `first.data` is the
/// address of the first of those elements.
std::vector<Piece> pieces_of_part(Piece first, Range part, DType dtype);

/// Cuts the shards of one tensor into pieces.
std::vector<Piece> pieces_of(std::span<Shard const> shards);
std::vector<Box> boxes_in(std::span<Piece const> pieces);

/// Copies the elements that two pieces have in common, by calls of `copy_rows(RowCopy)`.
template <class CopyRows>
void copy_common(Piece const& to, Piece const& from, DType dtype, CopyRows copy_rows) {
  Box const common = intersection(to.box, from.box);
  Index const count = common.numel();
  if (count == 0) return;
  Box const in_to = relative_to(common, to.box);
  Box const in_from = relative_to(common, from.box);
  Index const run = std::min(run_length(in_to, to.box.sizes), run_length(in_from, from.box.sizes));
  // Runs are evenly spaced along the innermost dimension that has more than one of them.
  Index block = 1;
  for (int dim = common.sizes.ndim() - 1; dim >= 0 && block <= run; --dim)
    block *= common.sizes[dim];

  auto const at = [&](Box const& inner, Piece const& piece, Index i) {
    return inner.global_index(piece.box.sizes, i);
  };
  auto const pitch = [&](Box const& inner, Piece const& piece) {
    return bytes_of(block == run ? run : at(inner, piece, run) - at(inner, piece, 0), dtype);
  };
  for (Index done = 0; done < count; done += block) {
    copy_rows(RowCopy{advance(to.data, at(in_to, to, done), dtype), pitch(in_to, to),
                      advance(from.data, at(in_from, from, done), dtype), pitch(in_from, from),
                      bytes_of(run, dtype), static_cast<std::size_t>(block / run)});
  }
}

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/tensor/piece.ipp>
#endif
