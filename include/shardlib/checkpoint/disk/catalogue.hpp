#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>

#include <map>
#include <span>
#include <string_view>
#include <vector>

namespace shardlib::detail {

/// Throws unless the piece has the tensor's dtype, and lies inside it.
void require_part_of(FileSet const& files, StoredTensor const& tensor, StoredPiece const& piece);

/// Throws unless the pieces hold each element of `box` once, in the tensor's dtype.
void require_tiling(FileSet const& files, Path const& folder, StoredTensor const& tensor,
                    Box const& box, std::span<StoredPiece const* const> pieces);

/// The whole tensors of some files, put together from their headers alone. The files must outlive
/// it.
class Catalogue {
 public:
  void add(StoredPiece const& piece) { pieces_[piece.entry.name].push_back(&piece); }

  /// A tensor's pieces, in the order of the files.
  [[nodiscard]] std::vector<StoredPiece const*> const& pieces_of(std::string_view name) const {
    return pieces_.at(name);
  }

  /// The tensors, sorted by name. With no manifest, each is taken to end where its pieces do.
  [[nodiscard]] std::vector<StoredTensor> infer_tensors(FileSet const& files,
                                                        Path const& folder) const;

 private:
  /// Grows the tensor's shape until it holds the box.
  static void reach(StoredTensor& tensor, Box const& box, Path const& file);

  std::map<std::string_view, std::vector<StoredPiece const*>> pieces_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/catalogue.ipp>
#endif
