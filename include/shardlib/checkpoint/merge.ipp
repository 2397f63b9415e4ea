#pragma once

#include <shardlib/checkpoint/disk/tensor_index.hpp>
#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/checkpoint/merge.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <array>
#include <vector>

namespace shardlib {

namespace detail {

inline ModelFiles model_files_of(TensorIndex const& index) {
  std::error_code ignored;
  return read_model_files(is_directory(index.path(), ignored) ? index.path()
                                                              : index.path().parent_path() / ".");
}

/// Whether a cast must pass the tensor over. A file does not say which of its tensors are weights,
/// so the library's scores, counts and scales are known by their names.
inline bool is_exact_number(StoredTensor const& tensor) {
  return tensor.name.ends_with("best.score") || tensor.name.ends_with("ema.count") ||
         tensor.name.ends_with("loss_scaler.scale");
}

/// An optimizer's count of a tensor's updates has that tensor's name at its end, and follows it.
inline std::optional<std::string> merged_name(std::string const& stored, Rename const& rename) {
  if (!rename) return stored;
  constexpr std::string_view mark = ".updates.";
  std::optional<std::string> name = rename(stored);
  std::size_t const at = stored.find(mark);
  if (name != stored || at == std::string::npos) return name;
  std::string const owner = stored.substr(at + mark.size());
  return stored.substr(0, at + mark.size()) + rename(owner).value_or(owner);
}

inline void require_other_folder(TensorIndex const& index, Path const& folder) {
  std::error_code ignored;
  bool is_inside = equivalent(folder, index.path(), ignored) ||
                   equivalent(folder / index_name, index.path(), ignored);
  for (std::size_t file = 0; file < index.files().size(); ++file) {
    for (Path const& path :
         {index.files().path(file), weakly_canonical(index.files().path(file), ignored)})
      is_inside |= equivalent(folder, path.parent_path() / ".", ignored);
  }
  if (!is_inside) return;
  throw UsageError("merging into ", quote_path(folder),
                   " could overwrite what is merged. Give another folder.");
}

}  // namespace detail

SHARDLIB_BODY std::vector<std::string> merge(TensorFiles const& files,
                                             std::filesystem::path const& folder,
                                             MergeOptions const& options) {
  detail::TensorIndex const& index = detail::tensor_index_of(files);
  if (options.dtype) detail::require_cast_target(*options.dtype);
  detail::require_other_folder(index, folder);
  index.check_files();
  detail::SafetensorsHeader header = detail::plain_header(files.values());
  std::vector<std::pair<StoredTensor const*, std::string>> work;
  for (StoredTensor const& tensor : files.tensors()) {
    auto const name = detail::merged_name(tensor.name, options.rename);
    if (!name) continue;
    index.check_pieces(tensor);
    bool const casts =
        options.dtype && detail::is_floating(tensor.dtype) && !detail::is_exact_number(tensor);
    header.tensors.push_back(casts ? detail::to_store(*name, tensor.shape, *options.dtype)
                                   : detail::to_store(tensor));
    header.tensors.back().name = *name;
    work.emplace_back(&tensor, *name);
  }
  detail::SafetensorsLayout const layout = detail::lay_out(std::move(header));

  ModelFiles beside = detail::model_files_of(index);
  if (options.dtype) detail::state_dtype_in_config(beside.files, *options.dtype);
  beside.files.merge(beside.nested_files);
  detail::ExportFolder staging{folder};
  detail::File const file = detail::prepare_export(
      staging, layout, {std::move(beside.files), true, options.replaces_other_model});
  std::uint64_t done = 0;
  std::vector<std::byte> buffer;
  for (auto const& entry : work) {
    StoredTensor const& tensor = *entry.first;
    detail::HeaderEntry const& out = *detail::find_by_name(layout.tensors, entry.second);
    DType const dtype = out.dtype.value_or(tensor.dtype);
    detail::for_each_range(
        {0, tensor.shape.numel()}, dtype, options.staging_bytes, [&](Range part) {
          buffer.resize(detail::bytes_of(part.size(), dtype));
          index.read(tensor, part, dtype, buffer.data());
          file.write(detail::offset_of(out, part.begin, dtype), buffer.data(), buffer.size());
          file.start_sync();
          done += buffer.size();
          if (options.progress) options.progress(done, layout.file_bytes - layout.prefix.size());
        });
  }
  file.sync();
  staging.commit();
  for (std::size_t i = 0; i < index.files().size(); ++i)
    std::erase(beside.left_out, index.files().path(i).filename().string());
  return beside.left_out;
}

}  // namespace shardlib
