#pragma once

#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/core/random.hpp>
#include <shardlib/tensor/shard.hpp>

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

namespace shardlib {

class TensorFiles;

namespace detail {
class TensorIndex;
TensorIndex const& tensor_index_of(TensorFiles const& files);
}  // namespace detail

/// Is called during long work, with the bytes done and the bytes in all.
using ProgressCallback = std::function<void(std::uint64_t done, std::uint64_t total)>;

/// How `TensorFiles` chooses among the files of a folder.
struct OpenOptions {
  /// In a folder with no manifest and no index, take every safetensors file even if one of them is
  /// model.safetensors. By default that one stands alone, as it does in transformers.
  bool every_file = false;
};

/// The tensors of a checkpoint, of PyTorch's sharded safetensors, of a Hugging Face folder or of
/// one file, read by range or box. With `shardlib::torch_files` it also takes the files of
/// `torch.save` and of `torch.distributed.checkpoint`. It needs no ranks. Copies are cheap, and
/// threads may share one.
/// What it returns by pointer, span or reference lasts as long as any copy.
class TensorFiles {
 public:
  /// Reads a manifest, or else the headers.
  /// @throws FileError for a file that is missing, cut, damaged or past a limit.
  explicit TensorFiles(std::filesystem::path const& path, OpenOptions const& options = {});

  /// The file or folder that was opened.
  [[nodiscard]] std::filesystem::path const& path() const;

  /// Every tensor, sorted by name.
  [[nodiscard]] std::span<StoredTensor const> tensors() const;

  /// A checkpoint's values, or else the metadata of the files.
  [[nodiscard]] Values const& values() const;

  /// What each object of PyTorch's files is that is neither a tensor nor a plain value, by name.
  /// One that has tensors inside says so, and a load finds it unexpected unless it is dropped.
  [[nodiscard]] Values const& passed_over() const;

  /// How many ranks saved it. Zero unless it is one of our checkpoints, which have checksums.
  [[nodiscard]] Index saving_ranks() const;
  /// The number of files of tensors. The manifest and side files do not count.
  [[nodiscard]] std::size_t file_count() const;

  /// The tensor of this name, or null.
  [[nodiscard]] StoredTensor const* find(std::string_view name) const;

  /// The tensor of this name.
  /// @throws FileError if there is none.
  [[nodiscard]] StoredTensor const& at(std::string_view name) const;

  /// Reads the row-major elements `range` into host memory. Floating dtypes convert to each other,
  /// block-scaled FP8 converts to them, and any other must match.
  template <Element T>
  void read(std::string_view name, Range range, std::span<T> values) const {
    read_as(name, range, dtype_of<T>, values.data(), std::ssize(values));
  }

  /// The same for a box, whose elements `values` gets in row-major order.
  template <Element T>
  void read_box(std::string_view name, Box const& box, std::span<T> values) const {
    read_as(name, box, dtype_of<T>, values.data(), std::ssize(values));
  }

  /// Checks that every file is there, with its size and header, and that the pieces make up their
  /// tensors. It reads no value.
  /// @throws FileError for the first fault.
  void verify_headers() const;

  /// The same, and then reads every byte and checks it, where the files have checksums.
  void verify(ProgressCallback const& progress = {}) const;

  /// Reads every byte of the files of tensors, and returns one checksum of them all, as text.
  [[nodiscard]] std::string checksum() const;

 private:
  friend detail::TensorIndex const& detail::tensor_index_of(TensorFiles const& files);

  void read_as(std::string_view name, Range range, DType dtype, void* values, Index count) const;
  void read_as(std::string_view name, Box const& box, DType dtype, void* values, Index count) const;
  void require_no_strays() const;

  std::shared_ptr<detail::TensorIndex const> index_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/tensor_files.ipp>
#endif
