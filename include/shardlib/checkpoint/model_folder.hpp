#pragma once

#include <shardlib/checkpoint/safetensors_reader.hpp>

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

// Which files of a Hugging Face model folder hold the weights.

namespace shardlib::detail {

inline constexpr std::string_view weights_name = "model.safetensors";
inline constexpr std::string_view index_name = "model.safetensors.index.json";
inline constexpr std::string_view safetensors_suffix = ".safetensors";

/// The names that each file supplies. Files are relative to the index's folder.
using WeightIndex = std::map<std::string, std::vector<std::string>>;

/// Judged by the text alone, because a link may well lead to a cache outside the folder.
inline bool stays_inside(Path const& relative) {
  return !relative.empty() && relative.is_relative() &&
         relative.native().find('\0') == std::string::npos &&
         std::find(relative.begin(), relative.end(), Path{".."}) == relative.end();
}

inline std::string read_index_text(File const& file) {
  std::uint64_t const size = file.size();
  if (size > max_json_bytes) {
    throw FileError("the index ", quote_path(file.path()), " has ", size,
                    " bytes, past the limit of ", describe_bytes(max_json_bytes),
                    ". Check that it is the right file.");
  }
  std::string text = file.read_text(0, size);
  refuse_lookalike(file, text);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw FileError("the index ", quote_path(file.path()), " is in UTF-16. Save it as UTF-8.");
  }
  return text;
}

inline WeightIndex read_index(Path const& path) {
  std::string const subject = "the index " + quote_path(path);
  WeightIndex index;
  std::set<std::string> seen;
  walk_json(read_index_text(File::open(path)), subject, [&](JsonValue const& value) {
    if (value.path.size() != 2 || value.path[0] != "weight_map") return;
    std::string const& name = value.path[1];
    require_entry_within_limits(subject, name, seen.size());
    require_entry_within_limits(subject, value.text, seen.size());
    if (!stays_inside(value.text)) {
      throw FileError(subject, " puts ", quote(name), " in ",
                      value.text.empty() ? "no file" : quote(value.text),
                      ". Use a relative path that stays inside the folder, with no '..'.");
    }
    if (!seen.insert(name).second) {
      throw FileError(subject, " lists ", quote(name), " twice. Remove one of the entries.");
    }
    index[std::string{value.text}].push_back(name);
  });
  if (index.empty()) {
    throw FileError(subject, " has no \"weight_map\" of tensors to files. Download it again.");
  }
  return index;
}

[[noreturn]] inline void refuse_folder_without_weights(Path const& folder,
                                                       std::vector<std::string> const& names) {
  auto const pickle = std::ranges::find_if(names, [](std::string const& name) {
    return name.starts_with("pytorch_model") && name.ends_with(".bin");
  });
  if (pickle != names.end()) {
    throw FileError(quote_path(folder), " holds ", quote(*pickle),
                    ", a Python pickle, and no safetensors file. Download the model's "
                    "safetensors files, or open it in transformers and call "
                    "save_pretrained.");
  }
  throw FileError(quote_path(folder), " holds neither ", weights_name, " nor ", index_name,
                  ". Give a model's folder, or a safetensors file.");
}

/// The folder's index, or else its one weight file.
inline Path find_weights(Path const& folder) {
  for (std::string_view const name : {index_name, weights_name}) {
    if (is_present(folder / name)) return folder / name;
  }
  std::vector<std::string> const names = list_folder(folder);
  std::vector<std::string> found;
  for (std::string const& name : names) {
    if (name.ends_with(safetensors_suffix) && !name.starts_with('.')) found.push_back(name);
  }
  if (found.empty()) refuse_folder_without_weights(folder, names);
  if (found.size() == 1) return folder / found[0];
  throw FileError(quote_path(folder), " holds ", found.size(), " safetensors files, such as ",
                  quote(found[0]), " and ", quote(found[1]), ", but no ", index_name,
                  ". Add the index, or give the path of one file.");
}

}  // namespace shardlib::detail
