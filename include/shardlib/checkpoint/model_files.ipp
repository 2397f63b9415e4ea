#pragma once

#include <shardlib/checkpoint/disk/checkpoint_folder.hpp>
#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/core/json.hpp>

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

namespace shardlib {

SHARDLIB_BODY bool is_model_file(std::string_view name) {
  // Wider patterns would publish, and at an overwrite delete, files such as wandb_config.json.
  return detail::is_vocabulary(name) ||
         detail::matches_any(
             name,
             "config.json generation_config.json tokenizer_config.json *processor_config.json "
             "quantize_config.json quantization_config.json hf_quant_config.json "
             "sentence_*_config.json "
             "config_sentence_transformers.json modules.json added_tokens.json "
             "special_tokens_map.json "
             "normalizer.json emoji.json chat_template*.json chat_template*.jinja "
             "configuration_*.py "
             "modeling_*.py tokenization_*.py processing_*.py image_processing_*.py "
             "video_processing_*.py "
             "feature_extraction_*.py");
}

namespace detail {

inline constexpr char const* modules_name = "modules.json";

SHARDLIB_BODY bool matches_any(std::string_view name, char const* patterns) {
  std::string const text{name};
  std::istringstream words{patterns};
  for (std::string pattern; words >> pattern;) {
    if (::fnmatch(pattern.c_str(), text.c_str(), FNM_PERIOD) == 0) return true;
  }
  return false;
}

SHARDLIB_BODY bool is_vocabulary(std::string_view name) {
  return matches_any(
      name,
      "tokenizer.json tokenizer.model* tekken.json vocab*.json *_vocab.json vocab.txt merges.txt "
      "dict.txt bpe.codes spiece.model sentencepiece*.model spm*.model tiktoken.model *.spm "
      "*.tiktoken "
      "entities.txt relations.txt");
}

inline std::set<std::string> model_subfolders(Path const& folder) {
  std::set<std::string> subfolders{"additional_chat_templates"};
  if (!is_present(folder / modules_name)) return subfolders;
  std::string const subject = quote_path(folder / modules_name);
  walk_json(read_json_text(File::open(folder / modules_name), subject), subject,
            [&](JsonValue const& value) {
              if (value.path.size() != 2 || value.path[1] != "path" || value.text.empty()) return;
              if (!stays_inside(value.text))
                throw FileError(
                    subject, " names ", quote(value.text),
                    ". Use a relative path that stays inside the folder, with no '..'.");
              Path const path = (Path{value.text} / "").lexically_normal().parent_path();
              if (!path.empty() && path != ".") subfolders.insert(path);
            });
  return subfolders;
}

SHARDLIB_BODY std::vector<std::string> list_model_files(Path const& folder) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  Manifest const manifest = is_checkpoint(folder) ? read_manifest(folder) : Manifest{};
  std::vector<std::string> paths = list_folder(folder);
  std::erase_if(paths, [&](std::string const& name) {
    bool const is_listed = manifest.files.contains(name) && !name.ends_with(safetensors_suffix);
    return !(is_listed || is_model_file(name)) || !is_regular_file(folder / name, ignored);
  });
  for (std::string const& subfolder : model_subfolders(folder)) {
    for (fs::directory_entry const& entry :
         fs::recursive_directory_iterator{folder / subfolder, ignored}) {
      std::string path = entry.path().lexically_relative(folder);
      if (entry.is_regular_file(ignored) && path.find("/.") == std::string::npos)
        paths.push_back(std::move(path));
    }
  }
  std::ranges::sort(paths);
  paths.erase(std::ranges::unique(paths).begin(), paths.end());
  return paths;
}

inline constexpr std::array config_dtypes{DType::float32, DType::bfloat16, DType::float16,
                                          DType::float64};

SHARDLIB_BODY std::optional<DType> dtype_in_config(SideFiles const& files) {
  auto const config = files.find(config_name);
  if (config == files.end()) return std::nullopt;
  std::map<std::string, DType> stated;
  walk_json(config->second, "the model's config.json", [&](JsonValue const& value) {
    for (DType const dtype : config_dtypes) {
      if (value.text == to_string(dtype)) stated[join(value.path, ".")] = dtype;
    }
  });
  for (char const* const key :
       {"dtype", "torch_dtype", "text_config.dtype", "text_config.torch_dtype"}) {
    if (stated.contains(key)) return stated[key];
  }
  return std::nullopt;
}

SHARDLIB_BODY void state_dtype_in_config(SideFiles& files, DType dtype) {
  auto const config = files.find(config_name);
  if (config == files.end()) return;
  // The text is edited in place, so that all else in it keeps its bytes.
  std::string& text = config->second;
  for (std::string_view const key : {R"("dtype")", R"("torch_dtype")"}) {
    for (std::size_t at = text.find(key); at != std::string::npos; at = text.find(key, at + 1)) {
      std::size_t const value =
          std::min(text.find_first_not_of(": \t\r\n", at + key.size()), text.size());
      for (DType const old : config_dtypes) {
        std::string const quoted = concat('"', old, '"');
        if (text.compare(value, quoted.size(), quoted) == 0)
          text.replace(value, quoted.size(), concat('"', dtype, '"'));
      }
    }
  }
}

}  // namespace detail

SHARDLIB_BODY ModelFiles read_model_files(std::filesystem::path const& folder) {
  ModelFiles model;
  std::set<std::string> taken{std::string{detail::manifest_name}};
  std::uint64_t bytes = 0;
  for (std::string const& path : detail::list_model_files(folder)) {
    detail::File const file = detail::File::open(folder / path);
    detail::require_side_files_fit(file.path().native(), bytes += file.size());
    bool const is_nested = path == detail::modules_name || !detail::is_plain_name(path);
    (is_nested ? model.nested_files : model.files)[path] = file.read_text(0, file.size());
    taken.insert(path.substr(0, path.find('/')));
  }
  model.left_out = detail::list_folder(folder);
  std::erase_if(model.left_out, [&](std::string const& name) {
    return taken.contains(name) || name.starts_with('.') ||
           detail::matches_any(name, "model*.safetensors* shard-*.safetensors *.bin.index.json");
  });
  return model;
}

}  // namespace shardlib
