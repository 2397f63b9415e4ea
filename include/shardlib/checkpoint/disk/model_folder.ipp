#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/format/safetensors_reader.hpp>

#include <algorithm>

namespace shardlib::detail {

SHARDLIB_BODY std::string read_json_text(File const& file, std::string_view subject) {
  std::uint64_t const size = file.size();
  if (size > max_json_bytes) {
    throw FileError(subject, " has ", size, " bytes, past the limit of ",
                    describe_bytes(max_json_bytes), ". Check that it is the right file.");
  }
  std::string text = file.read_text(0, size);
  refuse_lookalike(quote_path(file.path()), text);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw FileError(subject, " is in UTF-16. Save it as UTF-8.");
  }
  return text;
}

SHARDLIB_BODY WeightIndex read_index(Path const& path) {
  std::string const subject = "the index " + quote_path(path);
  return parse_index(read_json_text(File::open(path), subject), subject);
}

inline constexpr std::string_view torch_weights_name = "pytorch_model.bin";
inline constexpr std::string_view torch_index_name = "pytorch_model.bin.index.json";

/// The names that end so, and are not hidden.
inline std::vector<std::string> ending_with(std::vector<std::string> names, std::string_view end) {
  std::erase_if(names, [&](std::string const& name) {
    return name.starts_with('.') || !name.ends_with(end);
  });
  return names;
}

[[noreturn]] inline void refuse_folder_without_weights(Path const& folder,
                                                       std::vector<std::string> const& names) {
  if (!ending_with(names, distributed_suffix).empty()) {
    throw FileError(quote_path(folder), " is a distributed checkpoint with no ",
                    distributed_metadata_name,
                    ". Copy that hidden file too. If there is none, the ",
                    "save did not finish, or was made with `use_collectives` off: save again.");
  }
  for (char const* const suffix : {".pt", ".pth", ".bin", ".ckpt"}) {
    if (auto const found = ending_with(names, suffix); !found.empty()) {
      throw FileError(quote_path(folder), " holds no safetensors file, and no ", torch_weights_name,
                      ". To read a file such as ", quote(found.front()), ", give its own path.");
    }
  }
  bool const is_run =
      std::ranges::any_of(names, [](auto& name) { return name.starts_with("step-"); });
  throw FileError(quote_path(folder), " holds no safetensors file, such as ", weights_name, ". ",
                  is_run ? "It looks like a run folder: give one of its step-N folders."
                         : "Give a checkpoint, a model's folder or a safetensors file.");
}

SHARDLIB_BODY bool is_distributed_checkpoint(Path const& folder) {
  std::error_code ignored;
  if (!is_regular_file(folder / distributed_metadata_name, ignored)) return false;
  return !find_index(folder) && !is_present(folder / torch_weights_name) &&
         ending_with(list_folder(folder), safetensors_suffix).empty();
}

SHARDLIB_BODY std::optional<Path> find_index(Path const& folder) {
  if (is_present(folder / index_name)) return folder / index_name;
  std::vector<std::string> const names = list_folder(folder);
  std::vector<std::string> const indexes = ending_with(names, ".safetensors.index.json");
  if (indexes.size() == 1 && !is_present(folder / weights_name)) return folder / indexes[0];
  // transformers, too, takes the one file before an index.
  if (is_present(folder / torch_index_name) && !is_present(folder / torch_weights_name) &&
      ending_with(names, safetensors_suffix).empty())
    return folder / torch_index_name;
  return std::nullopt;
}

SHARDLIB_BODY std::vector<std::string> list_weight_files(Path const& folder) {
  std::vector<std::string> const names = list_folder(folder);
  std::vector<std::string> found;
  for (std::string const& name : ending_with(names, safetensors_suffix)) {
    std::string const plain = concat(name.substr(0, name.find('.')), safetensors_suffix);
    bool const is_variant = plain != name && std::ranges::binary_search(names, plain);
    if (!is_variant) found.push_back(name);
  }
  if (!found.empty()) return found;
  if (is_present(folder / torch_weights_name)) return {std::string{torch_weights_name}};
  found = ending_with(names, ".bin");
  std::erase_if(found, [](std::string const& name) { return !name.starts_with("pytorch_model-"); });
  if (found.empty()) refuse_folder_without_weights(folder, names);
  return found;
}

SHARDLIB_BODY void require_whole_series(Path const& folder, std::vector<std::string> const& names) {
  for (std::string const& name : names) {
    std::size_t const of = name.rfind("-of-");
    if (of == std::string::npos || of < 5 || name.rfind('.') != of + 9) {
      continue;
    }
    if ((name.substr(of - 5, 5) + name.substr(of + 4, 5)).find_first_not_of("0123456789") !=
        std::string::npos) {
      continue;
    }
    // Each file's neighbours must be there. Some series count from 0.
    int const number = std::stoi(name.substr(of - 5, 5));
    for (int const other : {number - 1, number + 1}) {
      auto const sibling = [&](int i) {
        return std::string{name}.replace(of - 5, 5, five_digits(i));
      };
      int const first = std::ranges::binary_search(names, sibling(0)) ? 0 : 1;
      if (other < first || other >= first + std::stoi(name.substr(of + 4, 5)) ||
          std::ranges::binary_search(names, sibling(other))) {
        continue;
      }
      throw FileError(quote_path(folder / sibling(other)), " is missing, though ", quote(name),
                      " is there. Download or copy the whole model again.");
    }
  }
}

}  // namespace shardlib::detail
