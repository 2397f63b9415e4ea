#pragma once

#include <shardlib/checkpoint/state.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>

#include <filesystem>
#include <optional>
#include <vector>

namespace shardlib {

struct MergeOptions {
  Rename rename{};
  /// What F32, BF16, F16 and F64 tensors are written in. By default each keeps its own.
  std::optional<DType> dtype{};
  ProgressCallback progress{};
  /// About the most memory that it takes beside the headers and the side files.
  std::size_t staging_bytes = std::size_t{16} << 20;
};

namespace detail {

/// A checkpoint's own, or in another folder those that look like a config's or a tokenizer's.
inline SideFiles side_files_of(Store const& store) {
  SideFiles files;
  for (auto const& [name, file] : store.manifest().files) {
    if (!file.rank) files[name] = store.side_file(name);
  }
  std::error_code ignored;
  if (!std::filesystem::is_directory(store.path(), ignored)) return files;
  for (std::string const& name : list_folder(store.path())) {
    constexpr std::array kinds{".json", ".txt", ".model", ".jinja", ".tiktoken"};
    if (std::ranges::count(kinds, Path{name}.extension().native()) == 0 || name.starts_with('.') ||
        name == manifest_name || name.ends_with(".index.json") || files.contains(name) ||
        !std::filesystem::is_regular_file(store.path() / name, ignored)) {
      continue;
    }
    File const file = File::open(store.path() / name);
    if (file.size() > max_side_file_bytes)
      refuse_large_side_file(file.path().native(), file.size());
    files[name] = file.read_text(0, file.size());
  }
  return files;
}

}  // namespace detail

/// Writes whole tensors as a plain Hugging Face folder, with the config and the tokenizer's files
/// if there are any. A checkpoint's values go in the file's metadata. It needs no ranks.
/// @throws FileError, which leaves `folder` as it was.
inline void merge(TensorFiles const& files, std::filesystem::path const& folder,
                  MergeOptions const& options = {}) {
  detail::Store const& store = store_of(files);
  if (options.dtype && !detail::is_floating(*options.dtype)) {
    throw UsageError("cannot cast to ", *options.dtype,
                     ". Use float32, bfloat16, float16 or float64.");
  }
  if (std::error_code ignored; equivalent(folder, files.path(), ignored) ||
                               equivalent(folder / detail::weights_name, files.path(), ignored)) {
    throw UsageError("merging ", detail::quote_path(files.path()),
                     " would overwrite it. Give another folder.");
  }
  files.verify_headers();
  detail::SafetensorsHeader header{{}, {files.values().begin(), files.values().end()}};
  header.metadata["format"] = "pt";
  std::vector<std::pair<StoredTensor const*, std::string>> work;
  for (StoredTensor const& tensor : files.tensors()) {
    auto const name = options.rename ? options.rename(tensor.name) : tensor.name;
    if (!name) continue;
    bool const casts = options.dtype && detail::is_floating(tensor.dtype);
    header.tensors.push_back(casts ? detail::to_store(*name, tensor.shape, *options.dtype)
                                   : detail::to_store(tensor));
    header.tensors.back().name = *name;
    work.emplace_back(&tensor, *name);
  }
  detail::SafetensorsLayout const layout = detail::lay_out(std::move(header));

  detail::ExportFolder staging{folder};
  staging.begin();
  detail::File const file = detail::prepare_export(staging, layout, detail::side_files_of(store));
  std::uint64_t done = 0;
  std::vector<std::byte> buffer;
  for (auto const& entry : work) {
    StoredTensor const& tensor = *entry.first;
    detail::TensorInFile const& out = *detail::find_by_name(layout.tensors, entry.second);
    DType const dtype = out.dtype.value_or(tensor.dtype);
    detail::for_each_piece(
        {0, tensor.shape.numel()}, dtype, options.staging_bytes, [&](Range part) {
          buffer.resize(detail::bytes_of(part.size(), dtype));
          store.read(tensor, Box::whole(tensor.shape), part, dtype, buffer.data());
          file.write(detail::offset_of(out, part.begin, dtype), buffer.data(), buffer.size());
          file.start_sync();
          done += buffer.size();
          if (options.progress) options.progress(done, layout.file_bytes - layout.prefix.size());
        });
  }
  file.sync();
  staging.commit();
}

}  // namespace shardlib
