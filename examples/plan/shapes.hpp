#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/storage/file.hpp>

#include <strings.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "llama/model/tensors.hpp"

// A model's names and shapes, from its files.

namespace plan {

using sl::Index;

/// With these, no model passes the library's limit of elements.
inline constexpr Index max_size = 1 << 20;
inline constexpr Index max_layers = 10'000;
inline constexpr Index max_vocabulary = 1 << 28;

/// The top-level members of a config.json.
class Config {
 public:
  explicit Config(std::filesystem::path const& file)
      : subject_{'\'' + sl::printable(file.native()) + '\''} {
    std::string const text = sl::detail::read_json_text(sl::detail::File::open(file), subject_);
    sl::detail::walk_json(text, subject_, [&](sl::detail::JsonValue const& value) {
      if (value.path.empty() || value.kind == Kind::null) return;
      if (!extension_ && is_extension(value)) extension_ = value.path[0];
      if (value.path.size() == 1)
        members_[value.path[0]] = {value.kind, std::string{value.text}, value.count};
    });
  }

  [[nodiscard]] Index size(char const* key, std::optional<Index> fallback = {},
                           Index most = max_size) const {
    auto const found = members_.find(key);
    if (found == members_.end() && fallback) return *fallback;
    if (found == members_.end() || found->second.kind != Kind::count || found->second.count == 0 ||
        std::cmp_greater(found->second.count, most)) {
      refuse(key, "a whole number from 1 to " + std::to_string(most));
    }
    return static_cast<Index>(found->second.count);
  }

  /// A size that divides `whole`, which is `whole_key`.
  [[nodiscard]] Index divisor(char const* key, std::optional<Index> fallback, Index whole,
                              char const* whole_key) const {
    Index const part = size(key, fallback);
    if (whole % part == 0) return part;
    refuse(key, "a number that divides " + std::string{whole_key} + ", " + std::to_string(whole));
  }

  [[nodiscard]] bool has(char const* key) const { return members_.contains(key); }

  [[nodiscard]] bool flag(char const* key, bool fallback) const {
    auto const found = members_.find(key);
    if (found != members_.end() && found->second.text != "true" && found->second.text != "false")
      refuse(key, "true or false");
    return found == members_.end() ? fallback : found->second.text == "true";
  }

  [[nodiscard]] std::string text(char const* key) const {
    return members_.contains(key) ? members_.at(key).text : "";
  }

  /// A key that adds tensors to the plain model, or changes their shapes.
  [[nodiscard]] std::optional<std::string> const& find_extension() const { return extension_; }

  [[noreturn]] void refuse_extension(std::string const& key) const {
    throw sl::FileError(subject_, " has ", key,
                        ", so its tensors are not those of a plain GPT-2 or Llama. Give the "
                        "model's safetensors folder, whose headers show them all.");
  }

  [[noreturn]] void refuse(char const* key, std::string const& expected) const {
    throw sl::FileError("in ", subject_, ", ", key,
                        members_.contains(key) ? " is not valid" : " is missing", ". Set it to ",
                        expected, '.');
  }

 private:
  using Kind = sl::detail::JsonValue::Kind;
  struct Member {
    Kind kind;
    std::string text;
    std::uint64_t count;
  };

  static bool is_extension(sl::detail::JsonValue const& value) {
    using sl::detail::matches_any;
    if (value.text == "false" || value.number == 0.0) return false;
    if (value.path[0] == "architectures")
      return !value.text.empty() && !matches_any(value.text, "*ForCausalLM *LMHeadModel GPT2Model");
    return matches_any(
        value.path.back(),
        "*expert* *moe* *lora_rank* *cross_attention* vision_config audio_config text_config "
        "*nextn* *_head_dim block_configs multi_query* *_per_layer auto_map");
  }

  std::optional<std::string> extension_;
  std::string subject_;
  std::map<std::string, Member, std::less<>> members_;
};

/// A model whose tensors can be split, as train_llama declares and places them.
struct Llama {
  explicit Llama(std::filesystem::path const& file)
      : config{lm::llama::read_sizes(file)}, plain{config, true}, sequence_parallel{plain} {
    plain.place(false);
    sequence_parallel.place(true);
    try {
      lm::llama::read_config(file);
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

  [[nodiscard]] sl::Model<> const& placed(bool sequence_parallel) const {
    if (!llama) return whole;
    return (sequence_parallel ? llama->sequence_parallel : llama->plain).model;
  }

  void add(std::string const& prefix, std::initializer_list<sl::Shape> shapes) {
    for (sl::Shape const& shape : shapes)
      whole.add(prefix + '.' + std::to_string(whole.tensors().size()), shape, sl::init::Empty{});
  }

  void add_blocks(Index count, std::initializer_list<sl::Shape> shapes) {
    for (Index block = 0; block < count; ++block) {
      whole.mark(std::to_string(block), lm::block_kind);
      add(std::to_string(block), shapes);
    }
  }
};

inline Shapes gpt2(Config const& config) {
  Index const width = config.size("hidden_size", config.size("n_embd", 768));
  Index const inner = config.size("n_inner", 4 * width);
  for (char const* const heads : {"n_head", "num_attention_heads"})
    static_cast<void>(config.divisor(heads, 1, width, "the width"));
  Index const vocabulary = config.size("vocab_size", 50257, max_vocabulary);
  Shapes shapes;
  shapes.add("top", {{vocabulary, width},
                     {config.size("max_position_embeddings",
                                  config.size("n_positions", 1024, max_vocabulary), max_vocabulary),
                      width},
                     {width},
                     {width}});
  if (!config.flag("tie_word_embeddings", true)) shapes.add("top", {{vocabulary, width}});
  shapes.add_blocks(
      config.size("num_hidden_layers", config.size("n_layer", 12, max_layers), max_layers),
      {{width},
       {width},
       {width, 3 * width},
       {3 * width},
       {width, width},
       {width},
       {width},
       {width},
       {width, inner},
       {inner},
       {inner, width},
       {width}});
  return shapes;
}

inline Shapes llama(Config const& config, std::filesystem::path const& file) {
  // transformers has defaults for these, but a plan for another model would mislead.
  for (char const* const key : {"hidden_size", "intermediate_size", "num_hidden_layers",
                                "num_attention_heads", "vocab_size"})
    static_cast<void>(config.size(key, {}, max_vocabulary));
  if (config.text("model_type") == "llama" && !config.has("head_dim")) {
    static_cast<void>(
        config.divisor("num_attention_heads", {}, config.size("hidden_size"), "hidden_size"));
  }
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

inline std::optional<Shapes> from_config(Config const& config, std::filesystem::path const& file) {
  std::string const type = config.text("model_type");
  if (type == "gpt2") return gpt2(config);
  if (type == "llama" || type == "qwen2" || type == "qwen3") return llama(config, file);
  return std::nullopt;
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
  Config const config{file};
  std::optional<std::string> const& extension = config.find_extension();
  if (auto shapes = extension ? std::nullopt : from_config(config, file)) return std::move(*shapes);
  if (is_folder && has_weights(path)) return from_headers(path);
  if (extension) config.refuse_extension(*extension);
  config.refuse("model_type",
                R"("gpt2", "llama", "qwen2" or "qwen3", or give the model's safetensors folder)");
}

}  // namespace plan
