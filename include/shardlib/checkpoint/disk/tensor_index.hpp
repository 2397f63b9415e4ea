#pragma once

#include <shardlib/checkpoint/disk/file_set.hpp>
#include <shardlib/checkpoint/options.hpp>
#include <shardlib/storage/staging_folder.hpp>
#include <shardlib/tensor/piece.hpp>

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace shardlib::detail {

/// The tensors of a checkpoint, of any safetensors files or of PyTorch's, and where their pieces
/// are.
class TensorIndex {
 public:
  /// A stored piece that holds some of what is wanted.
  struct Overlap {
    StoredPiece const* stored;
    /// The positions of the wanted pieces that it meets.
    std::vector<std::size_t> targets;
  };

  /// Reads a manifest, or else the headers. `every_file` is as in `OpenOptions`.
  TensorIndex(Path const& path, bool every_file);

  [[nodiscard]] Path const& path() const { return path_; }
  [[nodiscard]] std::vector<StoredTensor> const& tensors() const { return tensors_; }
  [[nodiscard]] FileSet const& files() const { return files_; }

  /// For files with no manifest, `ranks` is zero and the values are the files' metadata.
  [[nodiscard]] Manifest const& manifest() const { return manifest_; }
  /// What the objects of PyTorch's files are that are neither tensors nor values, by name.
  [[nodiscard]] Values const& passed_over() const { return passed_over_; }
  /// Those among them that have tensors inside, which nothing may leave out in silence.
  [[nodiscard]] Values const& unread() const { return unread_; }
  /// Throws unless a merge's `rename` maps each of those to nothing.
  void require_unread_dropped(Rename const& rename) const;
  [[nodiscard]] bool is_from_pytorch() const { return files_.has_pytorch_file(); }

  /// A checksum by which ranks compare what they load. It covers a checkpoint's manifest or
  /// metadata, or else the headers and a sample of the values.
  [[nodiscard]] std::string identity() const;

  /// Finds the stored pieces that meet the wanted ones, and throws unless they cover them. It
  /// reads no value.
  [[nodiscard]] std::vector<Overlap> locate(StoredTensor const& tensor,
                                            std::span<Piece const> wanted) const;

  /// Checks that every file is there, with its size and header.
  void check_files() const;
  /// Checks that the pieces make up the tensor.
  void check_pieces(StoredTensor const& tensor) const;

 private:
  [[nodiscard]] bool has_manifest() const { return manifest_.ranks > 0; }

  /// The pieces that may meet the boxes. With a manifest, this opens only the files of the ranks
  /// that the layout rule names.
  [[nodiscard]] std::vector<StoredPiece const*> candidates(StoredTensor const& tensor,
                                                           std::span<Box const> boxes) const;
  void open_checkpoint();
  void open_distributed();
  void open_folder(bool every_file);
  void open_alone(Path const& path);
  void take_notes(FileHeader const& header);
  std::size_t open_whole(Path const& path);
  void open_indexed(Path const& index);

  Path path_;
  FileSet files_;
  std::vector<StoredTensor> tensors_;  // sorted by name
  Manifest manifest_;
  Values passed_over_;
  Values unread_;
  /// The checksum of a distributed checkpoint's metadata. It is empty for other files.
  std::string metadata_checksum_;
  std::multimap<Index, std::size_t> by_rank_;
  /// Each tensor's pieces, in the order of the files. It is filled only if there is no manifest.
  std::map<std::string_view, std::vector<StoredPiece const*>> pieces_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/tensor_index.ipp>
#endif
