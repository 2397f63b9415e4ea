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

#include "gpt/model/tensors.hpp"
#include "llama/model/tensors.hpp"
#include "lm/model/settings.hpp"

// A model's names and shapes, from its files.

namespace plan {

using sl::Index;

/// What a config.json of any model says of its kind.
struct ModelKind {
  std::string type;
  /// A key that adds tensors to the plain model, or changes their shapes.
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

inline ModelKind kind_in(std::filesystem::path const& file, std::string const& subject) {
  using sl::detail::JsonValue;
  ModelKind kind;
  std::string const text = sl::detail::read_json_text(sl::detail::File::open(file), subject);
  sl::detail::walk_json(text, subject, [&](JsonValue const& value) {
    if (value.path.empty() || value.kind == JsonValue::Kind::null) return;
    if (!kind.extension && is_extension(value)) kind.extension = value.path[0];
    if (value.path.size() == 1 && value.path[0] == "model_type") kind.type = value.text;
  });
  return kind;
}

/// A model whose tensors can be split, as train_llama declares and places them.
struct Llama {
  explicit Llama(std::filesystem::path const& file)
      : config{lm::llama::read_sizes(file)}, plain{config, true}, sequence_parallel{plain} {
    plain.place(false);
    sequence_parallel.place(true);
    try {
      config = lm::llama::read_config(file);
    } catch (sl::FileError const& error) {
      refusal = error.message();
    }
  }

  lm::llama::Config config;
  lm::llama::Tensors plain;
  lm::llama::Tensors sequence_parallel;
  /// Why train_llama cannot run it.
  std::optional<std::string> refusal;
};

struct Shapes {
  /// Its blocks are marked. It is empty for a Llama.
  sl::Model<> whole;
  std::optional<Llama> llama;
  /// The elements of tensors that are not floating.
  double left_out = 0;
  /// Why there is no `llama`, as a clause.
  std::string why_no_llama = "it has no Llama, Qwen2 or Qwen3 config.json";

  [[nodiscard]] sl::Model<> const& placed(bool sequence_parallel) const {
    if (!llama) return whole;
    return (sequence_parallel ? llama->sequence_parallel : llama->plain).model;
  }
};

inline Shapes gpt2(std::filesystem::path const& file) {
  Shapes shapes;
  shapes.whole = lm::gpt::Tensors{lm::gpt::read_sizes(file), true}.model;
  return shapes;
}

inline Shapes llama(std::filesystem::path const& file, std::string const& type) {
  lm::Settings const settings{file, "model"};
  // transformers has defaults for these, but a plan for another model would mislead.
  for (char const* const key : {"hidden_size", "intermediate_size", "num_hidden_layers",
                                "num_attention_heads", "vocab_size"}) {
    if (!settings.has(key)) settings.refuse(key, "given");
  }
  int const width = settings.size("hidden_size", 0, lm::planning_limits.width);
  if (type == "llama" && !settings.has("head_dim") &&
      width % settings.size("num_attention_heads", 0, lm::Sizes::max_width) != 0)
    settings.refuse("num_attention_heads", "a divisor of hidden_size, " + std::to_string(width));
  Shapes shapes;
  shapes.llama.emplace(file);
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
  bool const is_folder = is_directory(path, ignored);
  std::filesystem::path const file = is_folder ? path / "config.json" : path;
  bool const is_config = is_folder ? exists(file, ignored)
                                   : ::strcasecmp(file.extension().c_str(), ".json") == 0 &&
                                         !file.native().ends_with(".index.json");
  if (!is_config) return from_headers(path);
  std::string const subject = '\'' + sl::printable(file.native()) + '\'';
  auto const [type, extension] = kind_in(file, subject);
  if (!extension && type == "gpt2") return gpt2(file);
  if (!extension && (type == "llama" || type == "qwen2" || type == "qwen3"))
    return llama(file, type);
  if (is_folder && has_weights(path)) {
    Shapes shapes = from_headers(path);
    if (extension)
      shapes.why_no_llama =
          "its config.json has " + *extension + ", so it is no plain Llama or Qwen";
    return shapes;
  }
  if (extension) {
    throw sl::FileError(subject, " has ", *extension,
                        ", so its tensors are not those of a plain GPT-2 or Llama. Give the "
                        "model's safetensors folder, whose headers show them all.");
  }
  throw sl::FileError("in ", subject, ", model_type is ", type.empty() ? "missing" : "not valid",
                      R"(. Set it to "gpt2", "llama", "qwen2" or "qwen3", or give the model's )",
                      "safetensors folder.");
}

}  // namespace plan
