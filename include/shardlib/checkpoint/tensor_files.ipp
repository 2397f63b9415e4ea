#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/format/checksum.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>

#include <string>
#include <vector>

namespace shardlib {

SHARDLIB_BODY TensorFiles::TensorFiles(std::filesystem::path const& path,
                                       OpenOptions const& options)
    : index_{std::make_shared<detail::TensorIndex const>(path, options.every_file)} {}

SHARDLIB_BODY detail::TensorIndex const& detail::tensor_index_of(TensorFiles const& files) {
  return *files.index_;
}

SHARDLIB_BODY std::filesystem::path const& TensorFiles::path() const { return index_->path(); }

SHARDLIB_BODY std::span<StoredTensor const> TensorFiles::tensors() const {
  return index_->tensors();
}

SHARDLIB_BODY Values const& TensorFiles::values() const { return index_->manifest().values; }

SHARDLIB_BODY Values const& TensorFiles::passed_over() const { return index_->passed_over(); }

SHARDLIB_BODY Index TensorFiles::saving_ranks() const { return index_->manifest().ranks; }

SHARDLIB_BODY std::size_t TensorFiles::file_count() const { return index_->files().size(); }

SHARDLIB_BODY StoredTensor const* TensorFiles::find(std::string_view name) const {
  return detail::find_by_name(index_->tensors(), name);
}

SHARDLIB_BODY StoredTensor const& TensorFiles::at(std::string_view name) const {
  if (StoredTensor const* const tensor = find(name)) return *tensor;
  throw FileError(detail::quote_path(path()), " has no tensor ", detail::quote(name),
                  ". Check that these are the right model's weights.");
}

SHARDLIB_BODY void TensorFiles::read_as(std::string_view name, Range range, DType dtype,
                                        void* values, Index count) const {
  StoredTensor const& tensor = at(name);
  bool const inside =
      0 <= range.begin && range.begin <= range.end && range.end <= tensor.shape.numel();
  if (!inside || range.size() != count) {
    throw ShapeError("cannot read elements ", range, " of ", detail::quote(name), " in ",
                     detail::quote_path(path()), ", of shape ", tensor.shape, ", into ", count,
                     " values. Give a range inside it, and an array of that size.");
  }
  detail::FileReader{*index_}.read(tensor, range, dtype, values);
}

SHARDLIB_BODY void TensorFiles::read_as(std::string_view name, Box const& box, DType dtype,
                                        void* values, Index count) const {
  StoredTensor const& tensor = at(name);
  if (!box.fits_in(tensor.shape) || box.numel() != count) {
    throw ShapeError("cannot read the box ", box, " of ", detail::quote(name), " in ",
                     detail::quote_path(path()), ", of shape ", tensor.shape, ", into ", count,
                     " values. Give a box inside it, and an array of that size.");
  }
  Piece const piece{box, values, dtype};
  detail::FileReader{*index_}.read(tensor, {&piece, 1});
}

SHARDLIB_BODY void TensorFiles::verify_headers() const {
  index_->check_files();
  for (StoredTensor const& tensor : tensors()) index_->check_pieces(tensor);
}

SHARDLIB_BODY void TensorFiles::verify(ProgressCallback const& progress) const {
  verify_headers();
  if (saving_ranks() > 0) require_no_strays();
  detail::FileSet const& files = index_->files();
  std::uint64_t total = 0;
  for (std::size_t file = 0; file < files.size(); ++file) {
    for (auto const& piece : files.header(file).pieces) total += piece.bytes.size();
  }
  std::uint64_t done = 0;
  auto const reach = [&](std::uint64_t bytes) {
    if (std::exchange(done, bytes) != bytes && progress) progress(done, total);
  };
  detail::FileReader reader{*index_};
  for (std::size_t file = 0; file < files.size(); ++file) {
    for (detail::StoredPiece const& piece : files.header(file).pieces) {
      // A strided piece has more or fewer elements than its bytes could hold.
      std::uint64_t const end = done + static_cast<std::uint64_t>(piece.bytes.size());
      reader.verify(piece, [&](std::size_t bytes) { reach(std::min(done + bytes, end)); });
      reach(end);
    }
  }
}

SHARDLIB_BODY std::string TensorFiles::checksum() const {
  constexpr std::uint64_t chunk_bytes = std::uint64_t{1} << 20;
  std::string sum;
  for (std::size_t i = 0; i < file_count(); ++i) {
    auto const file = index_->files().open(i);
    for (std::uint64_t at = 0, size = file->size(); at < size; at += chunk_bytes)
      sum = detail::checksum_of(file->read_text(at, std::min(chunk_bytes, size - at)).append(sum));
  }
  return sum;
}

SHARDLIB_BODY void TensorFiles::require_no_strays() const {
  for (std::string const& name : detail::list_folder(path())) {
    if (!name.ends_with(detail::safetensors_suffix) || name.starts_with('.') ||
        index_->manifest().files.contains(name))
      continue;
    throw FileError(
        detail::quote_path(path() / name),
        " is not part of the checkpoint, but PyTorch would read it as one. Move it away.");
  }
}

}  // namespace shardlib
