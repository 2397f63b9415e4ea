#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>

#include <map>
#include <span>
#include <string_view>
#include <vector>

namespace shardlib::detail {

struct PieceInFile {
  std::size_t file;
  StoredPiece const* piece;
};

void require_part_of(FileSet const& files, StoredTensor const& tensor, PieceInFile const& held);

/// Throws unless the pieces hold each element of `box` once, in the tensor's dtype.
void require_tiling(FileSet const& files, Path const& folder, StoredTensor const& tensor,
                    Box const& box, std::span<PieceInFile const> pieces);

/// The whole tensors of some files, put together from their headers alone. The files must outlive
/// it.
class Catalogue {
 public:
  void add(std::size_t file, StoredPiece const& piece) {
    pieces_[piece.stored.name].push_back({file, &piece});
  }

  void add_all(FileSet const& files, std::size_t file);

  /// In the order of the files.
  [[nodiscard]] std::vector<PieceInFile> const& pieces_of(std::string_view name) const {
    return pieces_.at(name);
  }

  /// Sorted by name. With no manifest, a tensor reaches as far as its pieces do.
  [[nodiscard]] std::vector<StoredTensor> infer_tensors(FileSet const& files,
                                                        Path const& folder) const;

 private:
  static void reach(StoredTensor& tensor, Box const& box, Path const& file);

  std::map<std::string_view, std::vector<PieceInFile>> pieces_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/catalogue.ipp>
#endif
