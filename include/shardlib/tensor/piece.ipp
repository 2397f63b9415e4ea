#pragma once

#include <shardlib/tensor/piece.hpp>

#include <unordered_map>
#include <utility>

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

SHARDLIB_BODY Index reach_of(Piece const& piece) {
  Index reach = 1;
  for (int dim = 0; dim < piece.strides.ndim(); ++dim)
    reach += (piece.box.sizes[dim] - 1) * piece.strides[dim];
  return reach;
}

/// The box that would make `box` one longer along `dim`.
inline Box row_after(Box box, int dim) {
  box.offsets[dim] += std::exchange(box.sizes[dim], 1);
  return box;
}

/// Makes `row` the last of `rows` along `dim`, if it lies where that would, and says whether it
/// did.
inline bool append_row(Piece& rows, Piece const& row, int dim) {
  Index const count = rows.box.sizes[dim];
  Index const distance = (static_cast<std::byte*>(row.data) - static_cast<std::byte*>(rows.data)) /
                         static_cast<Index>(size_of(row.dtype));
  Shape strides = row.strides;
  strides[dim] = rows.strides[dim];
  bool const fits = count == 1 ? distance >= reach_of(rows) : distance == count * strides[dim];
  if (!fits || row.box != row_after(rows.box, dim) || strides != rows.strides ||
      row.primary != rows.primary)
    return false;
  rows.strides[dim] = distance / count;
  ++rows.box.sizes[dim];
  return true;
}

/// Joins the pieces of one allocation that are rows along `dim`.
inline void join_rows(std::vector<Piece>& pieces, int dim) {
  std::unordered_map<std::uint64_t, std::size_t> by_next_row;
  for (Piece const& piece : std::exchange(pieces, {})) {
    auto const earlier = by_next_row.extract(tiling_mark(piece.box));
    bool const is_joined = earlier && append_row(pieces[earlier.mapped()], piece, dim);
    if (!is_joined) pieces.push_back(piece);
    std::size_t const at = is_joined ? earlier.mapped() : pieces.size() - 1;
    by_next_row[tiling_mark(row_after(pieces[at].box, dim))] = at;
  }
}

/// Whether two shards could be one.
inline bool goes_on_in_box(Shard const& shard, Shard const& next) {
  return runs_on(shard, next) && next.box == shard.box && next.part.begin == shard.part.end &&
         next.primary == shard.primary;
}

SHARDLIB_BODY std::vector<Piece> pieces_of(std::span<Shard const> shards) {
  std::vector<Piece> pieces;
  for (auto shard = shards.begin(); shard != shards.end();) {
    Piece first{shard->box, shard->data, shard->dtype, shard->memory, shard->primary};
    first.may_differ = shard->may_differ;
    Range part = shard->part;
    for (++shard; shard != shards.end() && goes_on_in_box(shard[-1], *shard); ++shard)
      part.end = shard->part.end;
    for (Piece const& piece : pieces_of_part(first, part)) pieces.push_back(piece);
  }
  if (shards.size() > 1 && std::ranges::all_of(shards, &Shard::shares_allocation)) {
    for (int dim = shards.front().box.sizes.ndim() - 2; dim >= 0; --dim) join_rows(pieces, dim);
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
