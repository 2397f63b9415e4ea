#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/storage/file.hpp>

#include <strings.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "gpt/model/tensors.hpp"
#include "lm/model/settings.hpp"
#include "plan/decoder.hpp"

// A model's names and shapes, from its files.

namespace plan {

/// What a config.json of any model says of its kind.
struct ModelKind {
  std::string type;
  /// A key that adds tensors to the plain model of that type, or changes their shapes.
  std::optional<std::string> extension;
};

inline bool is_extension(sl::detail::JsonValue const& value) {
  using sl::detail::matches_any;
  if (value.text == "false" || value.number == 0.0) return false;
  if (value.path[0] == "architectures")
    return !value.text.empty() && !matches_any(value.text, "*ForCausalLM *LMHeadModel GPT2Model");
  if (value.path[0] == "per_layer_config") return value.path.size() > 1;
  return matches_any(
      value.path.back(),
      "*expert* *moe* *lora_rank* *cross_attention* vision_config audio_config text_config "
      "*nextn* *_head_dim block_configs multi_query* *_per_layer auto_map");
}

/// Whether the plain model of that type has that key, though others have not.
inline bool is_native(std::string const& key, std::string const& type) {
  using sl::detail::matches_any;
  if (type == "mixtral")
    return matches_any(key, "num_local_experts num_experts num_experts_per_tok");
  return type == "deepseek_v3" &&
         matches_any(key,
                     "n_routed_experts n_shared_experts num_experts_per_tok moe_intermediate_size "
                     "moe_layer_freq q_lora_rank kv_lora_rank qk_*head_dim v_head_dim "
                     "num_nextn_predict_layers auto_map");
}

inline ModelKind kind_in(std::filesystem::path const& file, std::string const& subject) {
  using sl::detail::JsonValue;
  ModelKind kind;
  std::vector<std::string> keys;
  std::string const text = sl::detail::read_json_text(sl::detail::File::open(file), subject);
  sl::detail::walk_json(text, subject, [&](JsonValue const& value) {
    if (value.path.empty() || value.kind == JsonValue::Kind::null) return;
    if (is_extension(value)) keys.emplace_back(value.path[0]);
    if (value.path.size() == 1 && value.path[0] == "model_type") kind.type = value.text;
  });
  std::erase_if(keys, [&](std::string const& key) { return is_native(key, kind.type); });
  if (!keys.empty()) kind.extension = keys.front();
  return kind;
}

struct Shapes {
  /// Its blocks are marked. It is empty if there is a `decoder`.
  sl::Model<> whole;
  std::optional<Decoder> decoder;
  /// The elements of tensors that are not floating.
  double left_out = 0;
  /// Why there is no `decoder`, as a clause.
  std::string why_no_decoder = "it has no Llama, Qwen, Mixtral or DeepSeek-V3 config.json";

  [[nodiscard]] sl::Model<> const& model() const { return decoder ? decoder->placed() : whole; }
};

inline Shapes gpt2(std::filesystem::path const& file) {
  Shapes shapes;
  shapes.whole = lm::gpt::Tensors{lm::gpt::read_sizes(file), true}.model;
  return shapes;
}

inline Shapes deepseek(lm::Settings const& settings) {
  Shapes shapes;
  shapes.decoder.emplace(read_deepseek(settings));
  return shapes;
}

inline Shapes decoder(std::filesystem::path const& file, std::string const& type) {
  lm::Settings const settings{file, "model"};
  // transformers has defaults for these, but a plan for another model would mislead.
  for (char const* const key : {"hidden_size", "intermediate_size", "num_hidden_layers",
                                "num_attention_heads", "vocab_size"}) {
    if (!settings.has(key)) settings.refuse(key, "given");
  }
  if (type == "deepseek_v3") return deepseek(settings);
  int const width = settings.size("hidden_size", 0, lm::planning_limits.width);
  if (type == "llama" && !settings.has("head_dim") &&
      width % settings.size("num_attention_heads", 0, lm::Sizes::max_width) != 0)
    settings.refuse("num_attention_heads", "a divisor of hidden_size, " + std::to_string(width));
  Shapes shapes;
  shapes.decoder.emplace(file);
  return shapes;
}

/// Every floating tensor counts as trained. A name's block ends at its first part that is a number.
inline Shapes from_headers(std::filesystem::path const& path) {
  Shapes shapes;
  sl::TensorFiles const files{path};
  for (sl::StoredTensor const& tensor : files.tensors()) {
    if (!tensor.format_dtype.starts_with('F') && tensor.format_dtype != "BF16") {
      shapes.left_out += static_cast<double>(tensor.format_shape.numel());
      continue;
    }
    shapes.whole.add(tensor.name, tensor.format_shape, sl::init::Empty{});
    for (std::size_t start = 0, dot = 0; (dot = tensor.name.find('.', start)) != std::string::npos;
         start = dot + 1) {
      if (dot == start || tensor.name.find_first_not_of("0123456789", start) != dot) continue;
      shapes.whole.mark(tensor.name.substr(0, dot), lm::block_kind);
      break;
    }
  }
  if (shapes.whole.numel() > 0) return shapes;
  throw sl::FileError('\'' + sl::printable(path.native()),
                      "' has no floating weights. Give its config.json.");
}

inline bool has_weights(std::filesystem::path const& folder) {
  return std::any_of(std::filesystem::directory_iterator{folder}, {},
                     [](auto const& entry) { return entry.path().extension() == ".safetensors"; });
}

/// A folder's config.json comes first, since headers also show masks, copies and optimizer state.
inline Shapes read_shapes(std::filesystem::path const& path) {
  std::error_code ignored;
  if (::strcasecmp(path.c_str(), "deepseek-v3") == 0 && !exists(path, ignored))
    return deepseek(lm::Settings{lm::SettingList{}});
  bool const is_folder = is_directory(path, ignored);
  std::filesystem::path const file = is_folder ? path / "config.json" : path;
  bool const is_config = is_folder ? exists(file, ignored)
                                   : ::strcasecmp(file.extension().c_str(), ".json") == 0 &&
                                         !file.native().ends_with(".index.json");
  if (!is_config) return from_headers(path);
  std::string const subject = '\'' + sl::printable(file.native()) + '\'';
  auto const [type, extension] = kind_in(file, subject);
  if (!extension && type == "gpt2") return gpt2(file);
  if (!extension && sl::detail::matches_any(type, "llama qwen2 qwen3 mixtral deepseek_v3"))
    return decoder(file, type);
  if (is_folder && has_weights(path)) {
    Shapes shapes = from_headers(path);
    if (extension)
      shapes.why_no_decoder =
          "its config.json has " + *extension + ", which adds tensors that this tool cannot place";
    return shapes;
  }
  if (extension) {
    throw sl::FileError(subject, " has ", *extension,
                        ", so its tensors are not those of a model that this tool knows. Give the "
                        "model's safetensors folder, whose headers show them all.");
  }
  throw sl::FileError(
      "in ", subject, ", model_type is ", type.empty() ? "missing" : "not valid",
      R"(. Set it to "gpt2", "llama", "qwen2", "qwen3", "mixtral" or "deepseek_v3")",
      ", or give the model's safetensors folder.");
}

}  // namespace plan
