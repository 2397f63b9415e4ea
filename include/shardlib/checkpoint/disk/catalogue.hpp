#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>
#include <shardlib/core/box_index.hpp>

#include <map>
#include <string>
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
  std::vector<Box> boxes;
  for (PieceInFile const& held : pieces) {
    require_part_of(files, tensor, held);
    boxes.push_back(intersection(held.piece->box, box));
    marks += tiling_mark(boxes.back());
  }
  if (marks == tiling_mark(box)) return;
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

/// The whole tensors of some files, put together from their headers alone.
class Catalogue {
 public:
  struct Entry {
    StoredTensor tensor;
    /// In the order of the files.
    std::vector<PieceInFile> pieces{};
  };

  void add(std::size_t file, StoredPiece const& piece) {
    Entry& entry =
        entries_.try_emplace(piece.stored.name, Entry{stored_as(piece.stored)}).first->second;
    entry.pieces.push_back({file, &piece});
  }

  void add_all(FileSet const& files, std::size_t file) {
    for (StoredPiece const& piece : files.header(file).pieces) add(file, piece);
  }

  /// With no manifest, a tensor reaches as far as its pieces do.
  void infer_shapes(FileSet const& files, Path const& folder) {
    for (auto& [name, entry] : entries_) {
      Shape whole = entry.tensor.shape;
      for (auto const& [file, piece] : entry.pieces) {
        for (int dim = 0; dim < std::min(whole.ndim(), piece->box.sizes.ndim()); ++dim) {
          whole[dim] =
              std::max(whole[dim], piece->box.offsets[dim] +
                                       std::min(piece->box.sizes[dim], Shape::max_elements));
        }
      }
      static_cast<void>(whole.numel());
      widen(entry.tensor, whole);
      require_tiling(files, folder, entry.tensor, Box::whole(whole), entry.pieces);
    }
  }

  [[nodiscard]] std::map<std::string, Entry> const& entries() const { return entries_; }

 private:
  std::map<std::string, Entry> entries_;
};

}  // namespace shardlib::detail
