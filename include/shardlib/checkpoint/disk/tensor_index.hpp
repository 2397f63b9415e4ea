#pragma once

#include <shardlib/checkpoint/disk/catalogue.hpp>
#include <shardlib/storage/staging_folder.hpp>
#include <shardlib/tensor/piece.hpp>

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

/// The tensors of a checkpoint or of any safetensors files, and where their pieces are.
class TensorIndex {
 public:
  struct Source {
    PieceInFile stored;
    /// The positions of the wanted pieces that it meets.
    std::vector<std::size_t> targets;
  };

  TensorIndex(Path const& path, bool every_file) try : path_{readable_path(path)} {
    std::error_code ignored;  // opening it says what is wrong
    if (!std::filesystem::is_directory(path_, ignored)) {
      path_.native().ends_with(".index.json") ? open_indexed(path_) : open_alone(path_);
    } else if (is_checkpoint(path_)) {
      open_checkpoint();
      return;
    } else {
      open_folder(every_file);
    }
    tensors_ = catalogue_.infer_tensors(files_, path_);
    for (std::size_t file = 0; file < files_.size(); ++file) {
      manifest_.values.insert(files_.header(file).notes.begin(), files_.header(file).notes.end());
    }
  } catch (std::bad_alloc const&) {
    throw FileError("the headers of ", quote_path(path),
                    " do not fit in memory. Free some, or check that these are the right files.");
  }

  [[nodiscard]] Path const& path() const { return path_; }
  [[nodiscard]] std::vector<StoredTensor> const& tensors() const { return tensors_; }
  [[nodiscard]] FileSet const& files() const { return files_; }

  /// Where there is none, its `ranks` is zero and its values are the files' metadata.
  [[nodiscard]] Manifest const& manifest() const { return manifest_; }

  /// The same just for the same checkpoint, or for files with the same headers and the same sample
  /// of values.
  [[nodiscard]] std::string identity() const;

  /// The stored pieces that meet some boxes, which they are sure to cover. No value is read.
  [[nodiscard]] std::vector<Source> locate(StoredTensor const& tensor,
                                           std::span<Piece const> wanted) const;

  /// Fills pieces in host memory, as `dtype`. Pieces that share a chunk should come in order.
  void read(StoredTensor const& tensor, std::span<Piece const> wanted, DType dtype) const;

  /// Reads row-major elements of the whole tensor.
  void read(StoredTensor const& tensor, Range range, DType dtype, void* values) const {
    read(tensor, pieces_of_part({Box::whole(tensor.shape), values}, range, dtype), dtype);
  }

  /// Checks that every file is there, with its size and header.
  void check_files() const;
  /// Checks that the pieces make up the tensor.
  void check_pieces(StoredTensor const& tensor) const;

  void require_readable_as(StoredTensor const& tensor, DType wanted) const;

 private:
  [[nodiscard]] bool has_manifest() const { return manifest_.ranks > 0; }

  /// Under a manifest, this opens only the files of the ranks that the layout rule names.
  [[nodiscard]] std::vector<PieceInFile> candidates(StoredTensor const& tensor,
                                                    std::span<Box const> boxes) const;
  void open_checkpoint();
  void open_folder(bool every_file);
  static bool has_checksums(std::span<StoredPiece const> pieces);
  void open_alone(Path const& path);
  std::size_t open_whole(Path const& path);
  void open_indexed(Path const& index);

  Path path_;
  FileSet files_;
  /// Sorted by name.
  std::vector<StoredTensor> tensors_;
  Manifest manifest_;
  std::multimap<Index, std::size_t> by_rank_;
  /// Where there is no manifest.
  Catalogue catalogue_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/tensor_index.ipp>
#endif
