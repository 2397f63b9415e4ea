#pragma once

#include <shardlib/checkpoint/format/file_names.hpp>
#include <shardlib/storage/file.hpp>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Which files of a folder hold the weights. Safetensors come before PyTorch's own formats.

namespace shardlib::detail {

inline constexpr std::string_view distributed_metadata_name = ".metadata";
inline constexpr std::string_view distributed_suffix = ".distcp";

/// Reads all of a JSON file, within the limit of size. `subject` names it in errors.
std::string read_json_text(File const& file, std::string_view subject);
WeightIndex read_index(Path const& path);

/// Whether `torch.distributed.checkpoint` has finished a save there, and no safetensors lie beside
/// it.
bool is_distributed_checkpoint(Path const& folder);

/// Finds model.safetensors.index.json, or else a lone index of another name. Where there are no
/// safetensors, it finds pytorch_model.bin.index.json.
std::optional<Path> find_index(Path const& folder);

/// The folder's safetensors files, leaving out hidden ones, and variants of another such as
/// model.fp16.safetensors. If there are none, it gives pytorch_model.bin or the series of its
/// parts.
std::vector<std::string> list_weight_files(Path const& folder);

/// Throws if a series of files such as model-00001-of-00003.safetensors has a gap.
void require_whole_series(Path const& folder, std::vector<std::string> const& names);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/disk/model_folder.ipp>
#endif
