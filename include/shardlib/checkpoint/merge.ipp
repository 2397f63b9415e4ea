#pragma once

#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/disk/weight_writer.hpp>
#include <shardlib/checkpoint/format/held_codes.hpp>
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
  if (tensor.name.ends_with(scales_suffix)) return true;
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

/// The tensor whose scales these are, or null. In a checkpoint it is stored as plain bytes.
inline StoredTensor const* scaled_by(std::string_view name, TensorFiles const& files) {
  if (!name.ends_with(scales_suffix)) return nullptr;
  StoredTensor const* const codes = files.find(name.substr(0, name.size() - scales_suffix.size()));
  return codes != nullptr && codes->dtype == DType::uint8 ? codes : nullptr;
}

/// What a merge writes of a tensor, if anything. Floats of 8 bits or fewer become `plain`, if set.
inline std::optional<HeaderEntry> merged_entry(StoredTensor const& tensor, TensorFiles const& files,
                                               MergeOptions const& options,
                                               std::optional<DType> plain) {
  std::optional<std::string> name = merged_name(tensor.name, options.rename);
  if (!name) return std::nullopt;
  if (StoredTensor const* const codes = scaled_by(tensor.name, files)) {
    std::optional<std::string> const owner = merged_name(codes->name, options.rename);
    if (!owner || (plain && dequantizes(*codes, *plain))) return std::nullopt;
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

struct MergedValues {
  Values written;
  /// The stored names of the others, but for those that `rename` drops.
  std::vector<std::string> left_out;
};

inline MergedValues merged_values(TensorFiles const& files, MergeOptions const& options) {
  // A pickle holds whatever its program had at hand, such as keys and paths.
  bool const keeps = options.keeps_pytorch_values || !tensor_index_of(files).is_from_pytorch();
  MergedValues values;
  for (auto const& [stored, text] : files.values()) {
    std::optional<std::string> const name = merged_name(stored, options.rename);
    if (!name) continue;
    if (!keeps || is_reserved_key(*name)) {
      values.left_out.push_back(stored);
    } else if (!values.written.emplace(*name, text).second) {
      throw UsageError("two values would be written as ", quote(*name), ". Rename or drop one.");
    }
  }
  return values;
}

/// Throws unless a config of plain weights would be true of what is written.
inline void require_dequantized(TensorFiles const& files, WeightPlan const& plan,
                                std::string_view config) {
  auto const refusal = [&](std::string const& cause) {
    return FileError("cannot dequantize ", quote_path(files.path()), ": ", cause);
  };
  if (Quantization const stated = quantization_of(config); !stated.is_understood()) {
    throw refusal(concat("its quant_method is ", quote(stated.method),
                         ", and only block-scaled FP8 is understood. Merge it as it is."));
  }
  std::vector<HeaderEntry> const written = plan.headers();
  if (HeaderEntry const* const left = find_quantized(written)) {
    throw refusal(concat(quote(left->name), " would remain, since only weights that are stored as ",
                         codes_dtype, " are converted. ",
                         files.saving_ranks() > 0
                             ? "A checkpoint has FP8 as uint8, so merge it as it is, and "
                               "dequantize the result."
                             : "Drop that tensor, or merge the model as it is."));
  }
  for (StreamedFile const& file : plan.streamed()) {
    for (StreamedTensor const& tensor : file) {
      if (StoredTensor const& stored = files.tensors()[tensor.source]; is_fp8_scale(stored, files))
        throw refusal(concat("the scales ", quote(stored.name), " would remain. Drop them."));
    }
  }
}

/// Throws for whatever could not be read, but for damaged values. It makes the config agree.
inline WeightPlan plan_merge(TensorFiles const& files, FileReader& reader, SideFiles& beside,
                             Values const& values, MergeOptions const& options) {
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
  std::string const config = beside.contains(config_name) ? beside[config_name] : "";
  // The files of other programs state their own dtypes.
  std::optional<Shape> const tile =
      files.saving_ranks() > 0 ? label_held_codes(entries, config) : std::nullopt;
  WeightPlan plan{std::move(entries), values, options.max_file_bytes, tile};
  if (plain) require_dequantized(files, plan, config);
  if ((plain || tile) && beside.contains(config_name))
    beside[config_name] = with_scaling_of(config, plan);
  if (options.dtype) state_dtype_in_config(beside, *options.dtype);
  return plan;
}

inline void write_merged(TensorFiles const& files, FileReader& reader, WeightPlan const& plan,
                         Path const& staged, MergeOptions const& options) {
  std::vector<StreamedFile> const streamed = plan.streamed();
  WindowCutter cutter{streamed, {0, std::ssize(streamed)}, options.staging_bytes / 2};
  std::vector<std::byte> buffer(cutter.most_bytes());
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
  index.require_unread_dropped(options.rename);
  ModelFiles beside = detail::model_files_of(index);
  detail::FileReader reader{index, options.staging_bytes / 2};
  detail::MergedValues const values = detail::merged_values(files, options);
  detail::WeightPlan const plan =
      detail::plan_merge(files, reader, beside.files, values.written, options);
  beside.files.merge(beside.nested_files);

  detail::ExportFolder staging{folder};
  detail::prepare_export(staging, plan,
                         {std::move(beside.files), true, options.replaces_other_model});
  detail::write_merged(files, reader, plan,
                       detail::ExportFolder::new_files_in(folder, staging.staging_name()), options);
  staging.commit();
  for (std::size_t i = 0; i < index.files().size(); ++i)
    std::erase(beside.left_out, index.files().path(i).filename().string());
  beside.left_out.insert(beside.left_out.end(), values.left_out.begin(), values.left_out.end());
  return beside.left_out;
}

}  // namespace shardlib
