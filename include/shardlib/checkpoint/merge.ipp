#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/disk/weight_writer.hpp>
#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/checkpoint/format/scaling_config.hpp>
#include <shardlib/checkpoint/format/shard_file.hpp>
#include <shardlib/checkpoint/merge.hpp>
#include <shardlib/checkpoint/steps/export_steps.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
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

/// Whether the tensor scales an FP8 weight, by any convention: NAME.weight_scale_inv,
/// NAME.weight_scale and NAME.input_scale all do.
inline bool is_fp8_scale(StoredTensor const& tensor, TensorFiles const& files) {
  if (codes_of(tensor.name, files.tensors()) != nullptr) return true;
  std::size_t const last = tensor.name.rfind('.') + 1;
  StoredTensor const* const weight = files.find(tensor.name.substr(0, last) + "weight");
  return weight != nullptr && weight->format_dtype.starts_with("F8_") &&
         tensor.name.find("scale", last) != std::string::npos;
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

/// What a merge writes of a tensor, if anything. Floats of 8 bits or fewer become `plain`, if set.
inline std::optional<HeaderEntry> merged_entry(StoredTensor const& tensor, TensorFiles const& files,
                                               MergeOptions const& options,
                                               std::optional<DType> plain) {
  std::optional<std::string> name = merged_name(tensor.name, options.rename);
  if (!name) return std::nullopt;
  if (StoredTensor const* const codes = codes_of(tensor.name, files.tensors())) {
    std::optional<std::string> const owner = merged_name(codes->name, options.rename);
    if (plain || !owner) return std::nullopt;
    name = concat(*owner, scales_suffix);
  }
  if (plain && matches_any(tensor.format_dtype, "F8_* F6_* F4"))
    return to_store(*name, tensor.shape, *plain);
  if (options.dtype && is_floating(tensor.dtype) && !is_exact_number(tensor) &&
      !is_fp8_scale(tensor, files))
    return to_store(*name, tensor.shape, *options.dtype);
  HeaderEntry entry = to_store(tensor);
  entry.name = *name;
  return entry;
}

/// A file of PyTorch's may have values under names that safetensors metadata reserves.
inline Values merged_values(TensorFiles const& files) {
  return notes_in({{}, {files.values().begin(), files.values().end()}});
}

/// Throws for whatever could not be read, but for damaged values.
inline WeightPlan plan_merge(TensorFiles const& files, FileReader& reader, SideFiles const& beside,
                             MergeOptions const& options) {
  std::optional<DType> plain;
  if (options.dequantize)
    plain = options.dtype ? options.dtype : dtype_in_config(beside).value_or(DType::bfloat16);
  std::vector<WeightEntry> entries;
  for (std::size_t i = 0; i < files.tensors().size(); ++i) {
    StoredTensor const& tensor = files.tensors()[i];
    std::optional<HeaderEntry> entry = merged_entry(tensor, files, options, plain);
    if (!entry) continue;
    DType const dtype = entry->dtype.value_or(tensor.dtype);
    reader.check(tensor, std::vector{Box::whole(tensor.shape)}, dtype);
    entries.push_back({std::move(*entry), {i, tensor.shape, dtype}});
  }
  return {std::move(entries), merged_values(files), options.max_file_bytes};
}

inline void write_merged(TensorFiles const& files, FileReader& reader, WeightPlan const& plan,
                         Path const& staged, MergeOptions const& options) {
  std::vector<StreamedFile> const streamed = plan.streamed();
  WindowCutter cutter{streamed, {0, std::ssize(streamed)}, options.staging_bytes / 2};
  std::vector<std::byte> buffer = cutter.make_buffer();
  WeightWriter writer{plan, staged};
  for (std::uint64_t done = 0; !cutter.is_done();) {
    Window const window = cutter.next();
    for (Window::Part const& part : window.parts) {
      StreamedTensor const& tensor = streamed[window.file][part.tensor];
      StoredTensor const& stored = files.tensors()[tensor.source];
      if (part.elements.begin == 0) {
        reader.check(stored, std::vector{Box::whole(stored.shape)}, tensor.dtype);
        reader.crcs().check(stored);
      }
      reader.read(stored, part.elements, tensor.dtype, buffer.data() + part.offset);
      done += bytes_of(part.elements.size(), tensor.dtype);
    }
    writer.write(window, buffer.data());
    if (options.progress && !window.parts.empty()) options.progress(done, plan.total_bytes);
  }
}

}  // namespace detail

SHARDLIB_BODY std::vector<std::string> merge(TensorFiles const& files,
                                             std::filesystem::path const& folder,
                                             MergeOptions const& options) {
  detail::TensorIndex const& index = detail::tensor_index_of(files);
  if (options.dtype) detail::require_cast_target(*options.dtype);
  detail::require_other_folder(index, folder);
  index.check_files();
  ModelFiles beside = detail::model_files_of(index);
  detail::FileReader reader{index, options.staging_bytes / 2};
  detail::WeightPlan const plan = detail::plan_merge(files, reader, beside.files, options);
  if (options.dtype) detail::state_dtype_in_config(beside.files, *options.dtype);
  if (auto const config = beside.files.find(detail::config_name);
      options.dequantize && config != beside.files.end())
    config->second = detail::without_scaling(config->second);
  beside.files.merge(beside.nested_files);

  detail::ExportFolder staging{folder};
  detail::prepare_export(staging, plan,
                         {std::move(beside.files), true, options.replaces_other_model});
  detail::write_merged(files, reader, plan,
                       detail::ExportFolder::new_files_in(folder, staging.staging_name()), options);
  staging.commit();
  for (std::size_t i = 0; i < index.files().size(); ++i)
    std::erase(beside.left_out, index.files().path(i).filename().string());
  Values const written = detail::merged_values(files);
  for (auto const& value : files.values()) {
    if (!written.contains(value.first)) beside.left_out.push_back(value.first);
  }
  return beside.left_out;
}

}  // namespace shardlib
