#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>
#include <shardlib/core/box_index.hpp>

#include <map>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib::detail {

struct PieceInFile {
  std::size_t file;
  StoredPiece const* piece;
};

inline void require_part_of(FileSet const& files, StoredTensor const& tensor,
                            PieceInFile const& held) {
  StoredPiece const& piece = *held.piece;
  if (piece.stored.format_dtype == tensor.format_dtype && piece.box.fits_in(tensor.shape)) return;
  throw FileError(quote_path(files.path(held.file)), " holds ", piece.stored.format_dtype, ' ',
                  piece.box, " of ", quote(tensor.name), ", which is ", tensor.format_dtype, ' ',
                  tensor.shape,
                  " elsewhere. Keep the files of different models apart, or give the path of one.");
}

/// Throws unless the pieces hold each element of `box` once, in the tensor's dtype.
inline void require_tiling(FileSet const& files, Path const& folder, StoredTensor const& tensor,
                           Box const& box, std::span<PieceInFile const> pieces) {
  std::uint64_t marks = 0;
  std::uint64_t elements = 0;  // files can be made whose marks collide
  std::vector<Box> boxes;
  for (PieceInFile const& held : pieces) {
    require_part_of(files, tensor, held);
    boxes.push_back(intersection(held.piece->box, box));
    marks += tiling_mark(boxes.back());
    elements += static_cast<std::uint64_t>(boxes.back().numel());
  }
  if (marks == tiling_mark(box) && std::cmp_equal(elements, box.numel())) return;
  if (auto const both = BoxIndex{boxes}.find_overlap()) {
    throw FileError(quote_path(files.path(pieces[both->first].file)), " and ",
                    quote_path(files.path(pieces[both->second].file)), " both hold elements of ",
                    quote(tensor.name),
                    ". Remove one, add an index, or give the path of one file.");
  }
  throw FileError("the files in ", quote_path(folder), " lack some elements of ",
                  quote(tensor.name), " of shape ", tensor.shape,
                  ". A shard is missing: restore it, or save again.");
}

/// The whole tensors of some files, put together from their headers alone. The files must outlive
/// it.
class Catalogue {
 public:
  void add(std::size_t file, StoredPiece const& piece) {
    pieces_[piece.stored.name].push_back({file, &piece});
  }

  void add_all(FileSet const& files, std::size_t file) {
    for (StoredPiece const& piece : files.header(file).pieces) add(file, piece);
  }

  /// In the order of the files.
  [[nodiscard]] std::vector<PieceInFile> const& pieces_of(std::string_view name) const {
    return pieces_.at(name);
  }

  /// Sorted by name. With no manifest, a tensor reaches as far as its pieces do.
  [[nodiscard]] std::vector<StoredTensor> infer_tensors(FileSet const& files,
                                                        Path const& folder) const {
    std::vector<StoredTensor> tensors;
    tensors.reserve(pieces_.size());
    for (auto const& [name, pieces] : pieces_) {
      StoredTensor& tensor = tensors.emplace_back(stored_as(pieces.front().piece->stored));
      for (PieceInFile const& held : pieces) reach(tensor, held.piece->box, files.path(held.file));
      require_tiling(files, folder, tensor, Box::whole(tensor.shape), pieces);
    }
    return tensors;
  }

 private:
  static void reach(StoredTensor& tensor, Box const& box, Path const& file) {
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

  std::map<std::string_view, std::vector<PieceInFile>> pieces_;
};

}  // namespace shardlib::detail
