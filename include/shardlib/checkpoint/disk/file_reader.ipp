#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/core/box_index.hpp>
#include <shardlib/tensor/cast.hpp>
#include <shardlib/tensor/copier.hpp>

#include <algorithm>

namespace shardlib::detail {

/// Pieces with no memory, to locate boxes by.
inline std::vector<Piece> unplaced(std::span<Box const> boxes, DType dtype) {
  std::vector<Piece> pieces;
  pieces.reserve(boxes.size());
  for (Box const& box : boxes) pieces.push_back({box, nullptr, dtype});
  return pieces;
}

inline void* nowhere(Piece const& /*tile*/) { return nullptr; }

/// Whether a read could put the tile into `piece` as it is.
inline bool takes_in_place(Piece const& piece, Piece const& tile) {
  if (piece.dtype != tile.dtype || piece.memory == Memory::device ||
      intersection(piece.box, tile.box) != tile.box)
    return false;
  for (int dim = 0; dim < tile.strides.ndim(); ++dim) {
    if (tile.box.sizes[dim] > 1 && piece.strides[dim] != tile.strides[dim]) return false;
  }
  return true;
}

inline std::optional<int> inner_dim_of(Box const& box, Shape const& strides) {
  std::optional<int> inner;
  for (int dim = 0; dim < strides.ndim(); ++dim) {
    if (box.sizes[dim] > 1 && (!inner || strides[dim] < strides[*inner])) inner = dim;
  }
  return inner;
}

SHARDLIB_BODY void FileReader::check(StoredTensor const& tensor, std::span<Box const> boxes,
                                     DType dtype) {
  if (std::optional<Scales> const scales = conversion(tensor, dtype)) {
    std::vector<Box> tiles;
    for (Box const& box : boxes) tiles.push_back(scales_box(box, scales->tile));
    check(*scales->stored, tiles, scales->stored->dtype);
    crcs_.check(*scales->stored, unplaced(tiles, scales->stored->dtype));
  }
  std::vector<Piece> const wanted = unplaced(boxes, dtype);
  for (TensorIndex::Overlap const& overlap : index_->locate(tensor, wanted)) {
    auto const file = index_->files().open(overlap.stored->file);
    if (std::cmp_less(file->size(), overlap.stored->bytes.end))
      refuse_cut_file(*file, *overlap.stored);
  }
}

SHARDLIB_BODY void FileReader::verify(StoredTensor const& tensor, std::span<Box const> boxes) {
  std::vector<Piece> const wanted = unplaced(boxes, tensor.dtype);
  auto const ignore = [](Piece const& /*tile*/) {};
  for (TensorIndex::Overlap const& overlap : index_->locate(tensor, wanted)) {
    if (overlap.stored->checksums.empty()) continue;
    read_tiles(*overlap.stored, request_for(overlap, wanted, size_of(tensor.dtype)),
               {nowhere, ignore});
  }
}

SHARDLIB_BODY void FileReader::verify(StoredPiece const& stored,
                                      Callback<void(std::size_t bytes)> report) {
  crcs_.check(stored);
  if (stored.box.numel() == 0) return;
  DType const dtype = stored_as(stored).dtype;
  auto const element_bytes = static_cast<Index>(size_of(dtype));
  StoredPiece piece = stored;
  // Strides that overlap can show far more elements than the file holds.
  if (Index const spanned = stored.bytes.size() / element_bytes; spanned <= stored.box.numel()) {
    piece.box = Box::whole({spanned});
    piece.strides = {1};
  }
  auto const count = [&](Piece const& tile) { report(bytes_of(tile.box.numel(), dtype)); };
  read_tiles(piece, {{piece.box}, Index{checksum_chunk_bytes} / element_bytes}, {nowhere, count});
}

SHARDLIB_BODY void FileReader::read(StoredTensor const& tensor, std::span<Piece const> wanted,
                                    Copy copy) {
  if (wanted.empty()) return;
  std::optional<Scales> const scales = conversion(tensor, wanted.front().dtype);
  std::vector<TensorIndex::Overlap> const overlaps = index_->locate(tensor, wanted);
  BoxIndex const targets{boxes_in(wanted)};
  auto const place_of = [&](Piece const& tile) -> void* {
    std::vector<std::size_t> const met = targets.meeting(tile.box);
    if (met.size() != 1 || !takes_in_place(wanted[met.front()], tile)) return nullptr;
    return wanted[met.front()].within(tile.box).data;
  };
  auto const hand_out = [&](Piece const& values) {
    for (std::size_t const i : targets.meeting(values.box)) copy(wanted[i], values);
  };
  auto const take = [&](Piece const& tile) {
    if (scales) return dequantize(tile, *scales, hand_out);
    hand_out(tile);
  };
  std::size_t const element_bytes = size_of(tensor.dtype) + (scales ? sizeof(float) : 0);
  for (TensorIndex::Overlap const& overlap : overlaps)
    read_tiles(*overlap.stored, request_for(overlap, wanted, element_bytes), {place_of, take});
}

SHARDLIB_BODY void FileReader::read(StoredTensor const& tensor, std::span<Piece const> wanted) {
  read(tensor, wanted, [](Piece const& to, Piece const& from) { copy_on_host(to, from); });
}

SHARDLIB_BODY void FileReader::read(StoredTensor const& tensor, Range range, DType dtype,
                                    void* values) {
  if (range.empty()) return check(tensor, {}, dtype);
  read(tensor, pieces_of_part({Box::whole(tensor.shape), values, dtype}, range));
}

SHARDLIB_BODY std::optional<FileReader::Scales> FileReader::conversion(StoredTensor const& tensor,
                                                                       DType dtype) {
  if (can_cast(tensor.dtype, dtype)) return std::nullopt;
  if (dequantizes(tensor, dtype)) return scale_finder_.scales_of(tensor, dtype);
  throw FileError(quote(tensor.name), " in ", quote_path(index_->path()), " is stored as ",
                  tensor.format_dtype, ", which cannot be read as ", dtype, ". ", casting_rule,
                  ": read it as ", tensor.dtype, '.');
}

SHARDLIB_BODY TileRequest FileReader::request_for(TensorIndex::Overlap const& overlap,
                                                  std::span<Piece const> wanted,
                                                  std::size_t element_bytes) const {
  StoredPiece const& stored = *overlap.stored;
  std::vector<Box> boxes;
  for (std::size_t const i : overlap.targets)
    boxes.push_back(intersection(wanted[i].box, stored.box));
  auto const largest = static_cast<std::size_t>(
      std::ranges::max_element(boxes, {}, [](Box const& box) { return box.numel(); }) -
      boxes.begin());
  Piece const& typical = wanted[overlap.targets[largest]];
  std::optional<int> const inner_dim = inner_dim_of(boxes[largest], typical.strides);

  // A tile of one chunk stays in the cache until it is copied. One that is transposed needs rows.
  constexpr std::size_t largest_tile_bytes = std::size_t{1} << 30;
  auto const budget = static_cast<Index>(
      std::clamp(staging_bytes_ / 2, element_bytes, largest_tile_bytes) / element_bytes);
  Index const row = inner_dim ? std::min(stored.strides[*inner_dim], budget) : 0;
  Index const best = std::max(static_cast<Index>(checksum_chunk_bytes / element_bytes),
                              2 * transposed_tile_rows * row);
  return {std::move(boxes), std::min(best, budget), inner_dim};
}

SHARDLIB_BODY void FileReader::read_tiles(StoredPiece const& stored, TileRequest const& request,
                                          TileSink const& sink) {
  detail::read_tiles(*index_->files().open(stored.file), stored, request, sink, staged_);
}

SHARDLIB_BODY void FileReader::dequantize(Piece const& codes, Scales const& scales,
                                          Callback<void(Piece const&)> take) {
  // This takes one turn, unless the file's strides repeat values.
  for_each_range({0, codes.box.numel()}, DType::float32, staging_bytes_ / 2, [&](Range window) {
    for (Box const& box : boxes_of_part(codes.box, window)) {
      std::vector<float> const factors = read_scales(*scales.stored, scales_box(box, scales.tile));
      if (auto const count = static_cast<std::size_t>(box.numel()); dequantized_.size() < count)
        dequantized_ = std::vector<float>(count);
      dequantize_tiles(codes.within(box), scales.tile, factors.data(), dequantized_.data());
      take({box, dequantized_.data(), DType::float32});
    }
  });
}

SHARDLIB_BODY std::vector<float> FileReader::read_scales(StoredTensor const& scales,
                                                         Box const& box) const {
  FileReader reader{*index_, staging_bytes_ / 4};  // this one's buffer holds the codes
  std::vector<float> values(static_cast<std::size_t>(box.numel()));
  std::vector<std::uint8_t> exponents(is_floating(scales.dtype) ? 0 : values.size());
  Piece const piece = exponents.empty() ? Piece{box, values.data(), DType::float32}
                                        : Piece{box, exponents.data(), DType::uint8};
  reader.read(scales, {&piece, 1});
  std::ranges::transform(exponents, values.begin(), from_e8m0);
  return values;
}

}  // namespace shardlib::detail
