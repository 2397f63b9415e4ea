#pragma once

#include <shardlib/checkpoint/disk/store.hpp>

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// Told the bytes done and the bytes in all, as long work goes on.
using ProgressCallback = std::function<void(std::uint64_t done, std::uint64_t total)>;

/// How `TensorFiles` chooses among the files of a folder.
struct OpenOptions {
  /// In a folder with no manifest and no index, take every safetensors file even if one of them is
  /// model.safetensors. By default that one stands alone, as it does in transformers.
  bool every_file = false;
};

/// The tensors of a checkpoint, of PyTorch's sharded safetensors, of a Hugging Face folder or of
/// one file, read by range. It needs no ranks. Copies are cheap, and threads may share one.
/// What it returns by pointer, span or reference lasts as long as any copy.
class TensorFiles {
 public:
  /// Reads a manifest, or else the headers.
  /// @throws FileError for a file that is missing, cut, damaged or past a limit.
  explicit TensorFiles(std::filesystem::path const& path, OpenOptions const& options = {})
      : store_{std::make_shared<detail::Store const>(path, options.every_file)} {}

  /// The file or folder that was opened.
  [[nodiscard]] std::filesystem::path const& path() const { return store_->path(); }

  /// Sorted by name.
  [[nodiscard]] std::span<StoredTensor const> tensors() const { return store_->tensors(); }

  /// A checkpoint's, or else the metadata of the files.
  [[nodiscard]] Values const& values() const { return store_->manifest().values; }

  /// How many ranks saved it. Zero unless it is one of our checkpoints, which have checksums.
  [[nodiscard]] Index saving_ranks() const { return store_->manifest().ranks; }
  /// Of safetensors files. The manifest and side files do not count.
  [[nodiscard]] std::size_t file_count() const { return store_->files().size(); }

  /// Null if there is none.
  [[nodiscard]] StoredTensor const* find(std::string_view name) const {
    return detail::find_by_name(store_->tensors(), name);
  }

  /// @throws FileError if there is none.
  [[nodiscard]] StoredTensor const& at(std::string_view name) const {
    if (StoredTensor const* const tensor = find(name)) return *tensor;
    throw FileError(detail::quote_path(path()), " has no tensor ", detail::quote(name),
                    ". Check that these are the right model's weights.");
  }

  /// Reads the row-major elements `range` into host memory. Floating dtypes convert to each other,
  /// and any other must match.
  template <Element T>
  void read(std::string_view name, Range range, std::span<T> values) const {
    StoredTensor const& tensor = at(name);
    bool const inside =
        0 <= range.begin && range.begin <= range.end && range.end <= tensor.shape.numel();
    if (!inside || range.size() != std::ssize(values)) {
      throw ShapeError("cannot read elements ", range, " of ", detail::quote(name), " in ",
                       detail::quote_path(path()), ", of shape ", tensor.shape, ", into ",
                       values.size(),
                       " values. Give a range inside it, and an array of that size.");
    }
    store_->read(tensor, range, dtype_of<T>, values.data());
  }

  /// Checks that every file is there, with its size and header, and that the pieces make up their
  /// tensors. It reads no value.
  /// @throws FileError for the first fault.
  void verify_headers() const {
    for (std::size_t file = 0; file < file_count(); ++file)
      static_cast<void>(store_->files().header(file));
    for (auto const& [name, file] : store_->manifest().files) {
      if (!file.rank) detail::require_listed(path() / name, file);
    }
    for (StoredTensor const& tensor : tensors()) {
      detail::Piece const whole{Box::whole(tensor.shape)};
      static_cast<void>(store_->locate(tensor, {&whole, 1}));
    }
  }

  /// The same, and then reads every byte and checks it, where the files have checksums.
  void verify(ProgressCallback const& progress = {}) const {
    verify_headers();
    if (saving_ranks() > 0) require_no_strays();
    detail::FileSet const& files = store_->files();
    std::uint64_t total = 0;
    for (std::size_t file = 0; file < files.size(); ++file) {
      for (auto const& piece : files.header(file).pieces) total += piece.stored.bytes.size();
    }
    std::uint64_t done = 0;
    std::vector<std::byte> chunk(detail::checksum_chunk_bytes);
    for (std::size_t file = 0; file < files.size(); ++file) {
      for (detail::StoredPiece const& piece : files.header(file).pieces) {
        DType const dtype = detail::stored_as(piece.stored).dtype;
        detail::PieceReader reader{files.open(file), piece, dtype};
        detail::for_each_range({0, piece.box.numel()}, dtype, chunk.size(), [&](Range range) {
          reader.read(range, dtype, chunk.data());
          done += detail::bytes_of(range.size(), dtype);
          if (progress) progress(done, total);
        });
      }
    }
  }

  /// The library's way in.
  friend detail::Store const& store_of(TensorFiles const& files) { return *files.store_; }

 private:
  void require_no_strays() const {
    for (std::string const& name : detail::list_folder(path())) {
      if (!name.ends_with(detail::safetensors_suffix) || name.starts_with('.') ||
          store_->manifest().files.contains(name))
        continue;
      throw FileError(
          detail::quote_path(path() / name),
          " is not part of the checkpoint, but PyTorch would read it as one. Move it away.");
    }
  }

  std::shared_ptr<detail::Store const> store_;
};

}  // namespace shardlib
