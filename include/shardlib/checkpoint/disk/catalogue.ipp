#pragma once

#include <shardlib/checkpoint/disk/catalogue.hpp>
#include <shardlib/core/box_index.hpp>

#include <algorithm>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY void require_part_of(FileSet const& files, StoredTensor const& tensor,
                                   StoredPiece const& piece) {
  if (piece.entry.format_dtype == tensor.format_dtype && piece.box.fits_in(tensor.shape)) return;
  throw FileError(quote_path(files.path(piece.file)), " holds ", piece.entry.format_dtype, ' ',
                  piece.box, " of ", quote(tensor.name), ", which is ", tensor.format_dtype, ' ',
                  tensor.shape,
                  " elsewhere. Keep the files of different models apart, or give the path of one.");
}

SHARDLIB_BODY void require_tiling(FileSet const& files, Path const& folder,
                                  StoredTensor const& tensor, Box const& box,
                                  std::span<StoredPiece const* const> pieces) {
  std::uint64_t marks = 0;
  std::uint64_t elements = 0;  // files can be made whose marks collide
  std::vector<Box> boxes;
  for (StoredPiece const* const piece : pieces) {
    require_part_of(files, tensor, *piece);
    boxes.push_back(intersection(piece->box, box));
    marks += tiling_mark(boxes.back());
    elements += static_cast<std::uint64_t>(boxes.back().numel());
  }
  if (marks == tiling_mark(box) && std::cmp_equal(elements, box.numel())) return;
  if (auto const both = BoxIndex{boxes}.find_overlap()) {
    throw FileError(quote_path(files.path(pieces[both->first]->file)), " and ",
                    quote_path(files.path(pieces[both->second]->file)), " both hold elements of ",
                    quote(tensor.name),
                    ". Remove one, add an index, or give the path of one file.");
  }
  throw FileError("the files in ", quote_path(folder), " lack some elements of ",
                  quote(tensor.name), " of shape ", tensor.shape,
                  ". A shard is missing: restore it, or save again.");
}

SHARDLIB_BODY std::vector<StoredTensor> Catalogue::infer_tensors(FileSet const& files,
                                                                 Path const& folder) const {
  std::vector<StoredTensor> tensors;
  tensors.reserve(pieces_.size());
  for (auto const& [name, pieces] : pieces_) {
    StoredTensor& tensor = tensors.emplace_back(stored_as(pieces.front()->entry));
    if (tensor.is_too_deep) continue;
    for (StoredPiece const* const piece : pieces)
      reach(tensor, piece->box, files.path(piece->file));
    require_tiling(files, folder, tensor, Box::whole(tensor.shape), pieces);
  }
  return tensors;
}

SHARDLIB_BODY void Catalogue::reach(StoredTensor& tensor, Box const& box, Path const& file) {
  Shape whole = tensor.shape;
  for (int dim = 0; dim < std::min(whole.ndim(), box.sizes.ndim()); ++dim) {
    whole[dim] = std::max(whole[dim], extent_of(box, dim).end);
  }
  if (is_within_limits(whole)) {
    widen(tensor, whole);
    if (is_within_limits(tensor.format_shape)) return;
  }
  throw FileError(quote_path(file), " holds ", box, " of ", quote(tensor.name),
                  ", which takes that past the limit of 2^59 elements. Save it again.");
}

}  // namespace shardlib::detail
