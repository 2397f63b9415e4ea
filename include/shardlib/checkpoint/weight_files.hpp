#pragma once

#include <shardlib/checkpoint/model_folder.hpp>
#include <shardlib/tensor/shard_io.hpp>

#include <algorithm>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardlib {

/// A model's weights in safetensors files, read by range.
///
/// Move-only. The files stay open, so replacing them on disk does not change what is read. Threads
/// may share one object.
class WeightFiles {
 public:
  /// `path` is a safetensors file, an index, or a folder that holds either. Only headers are read.
  /// @throws FileError for a file that is missing, cut, damaged or past a limit.
  explicit WeightFiles(std::filesystem::path path) : path_{std::move(path)} {
    std::error_code ignored;  // opening it says what is wrong
    bool const is_folder = std::filesystem::is_directory(path_, ignored);
    detail::Path const found = is_folder ? detail::find_weights(path_) : path_;
    found.native().ends_with(".index.json") ? open_indexed(found) : open_whole(found);
    std::ranges::sort(tensors_, {}, &StoredTensor::name);
  }

  [[nodiscard]] std::filesystem::path const& path() const { return path_; }

  /// Sorted by name.
  [[nodiscard]] std::span<StoredTensor const> tensors() const { return tensors_; }

  /// Null if there is none.
  [[nodiscard]] StoredTensor const* find(std::string_view name) const {
    return detail::find_by_name(tensors_, name);
  }

  /// @throws FileError if there is none.
  [[nodiscard]] StoredTensor const& at(std::string_view name) const {
    if (StoredTensor const* const tensor = find(name)) return *tensor;
    throw FileError(detail::quote_path(path_), " has no tensor ", detail::quote(name),
                    ". Check that these are the right model's weights.");
  }

  /// Reads the row-major elements `range` into host memory. Floating dtypes convert to each other,
  /// and any other must match. No read, and no buffer, is larger than `staging_bytes`.
  template <Element T>
  void read(std::string_view name, Range range, std::span<T> values,
            std::size_t staging_bytes = detail::default_staging_bytes) const {
    StoredTensor const& tensor = at(name);
    require_range(tensor, range, std::ssize(values));
    detail::read_elements(file_of(*this, tensor), tensor, range, dtype_of<T>, values.data(),
                          staging_bytes);
  }

  /// The library's way in.
  friend detail::File const& file_of(WeightFiles const& files, StoredTensor const& tensor) {
    return files.files_[files.file_numbers_.at(tensor.name)];
  }

 private:
  void open_whole(detail::Path const& path) {
    files_.push_back(detail::File::open(path));
    for (StoredTensor& tensor : detail::read_header(files_.back()).tensors) add(std::move(tensor));
  }

  void open_indexed(detail::Path const& index) {
    for (auto const& [file, names] : detail::read_index(index)) {
      detail::Path const path = index.parent_path() / file;
      auto const refuse = [&](std::string const& name, std::string_view fault) {
        throw FileError("the index ", detail::quote_path(index), " puts ", detail::quote(name),
                        " in ", detail::quote_path(path), fault,
                        ". Download or copy the whole model again.");
      };
      if (!detail::is_present(path)) refuse(names.front(), ", which is missing");
      files_.push_back(detail::File::open(path));
      detail::SafetensorsHeader const header = detail::read_header(files_.back());
      for (std::string const& name : names) {
        StoredTensor const* const tensor = detail::find_by_name(header.tensors, name);
        tensor != nullptr ? add(*tensor) : refuse(name, ", which does not hold it");
      }
    }
  }

  /// Adds a tensor of the file that was opened last.
  void add(StoredTensor tensor) {
    file_numbers_.emplace(tensor.name, files_.size() - 1);
    tensors_.push_back(std::move(tensor));
  }

  void require_range(StoredTensor const& tensor, Range range, Index room) const {
    bool const inside =
        0 <= range.begin && range.begin <= range.end && range.end <= tensor.shape.numel();
    if (inside && range.size() == room) return;
    throw ShapeError("cannot read elements ", range, " of ",
                     detail::describe(tensor, file_of(*this, tensor)), ", of shape ", tensor.shape,
                     ", into ", room,
                     " values. Give a range inside it, and an array of that size.");
  }

  std::filesystem::path path_;
  std::vector<detail::File> files_;
  std::vector<StoredTensor> tensors_;
  std::map<std::string, std::size_t> file_numbers_;
};

}  // namespace shardlib
