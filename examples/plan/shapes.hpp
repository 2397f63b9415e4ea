#pragma once

#include <shardlib/checkpoint/tensor_files.hpp>
#include <shardlib/fsdp/wrap.hpp>

#include <strings.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>

// A model's names and shapes, from its files.

namespace plan {

using sl::Index;

/// The top-level members of a config.json.
class Config {
 public:
  explicit Config(std::filesystem::path const& file)
      : subject_{'\'' + sl::printable(file.native()) + '\''} {
    std::string const text = sl::detail::read_json_text(sl::detail::File::open(file), subject_);
    sl::detail::walk_json(text, subject_, [&](sl::detail::JsonValue const& value) {
      if (value.path.size() != 1 || value.kind == Kind::null) return;
      members_[value.path[0]] = {value.kind, std::string{value.text}, value.count};
    });
  }

  [[nodiscard]] Index size(char const* key, std::optional<Index> fallback = {},
                           Index most = 1 << 24) const {
    auto const found = members_.find(key);
    if (found == members_.end() && fallback) return *fallback;
    if (found == members_.end() || found->second.kind != Kind::count || found->second.count == 0 ||
        std::cmp_greater(found->second.count, most)) {
      refuse(key, "a whole number from 1 to " + std::to_string(most));
    }
    return static_cast<Index>(found->second.count);
  }

  [[nodiscard]] bool flag(char const* key, bool fallback) const {
    auto const found = members_.find(key);
    if (found != members_.end() && found->second.text != "true" && found->second.text != "false")
      refuse(key, "true or false");
    return found == members_.end() ? fallback : found->second.text == "true";
  }

  [[nodiscard]] std::string text(char const* key) const {
    return members_.contains(key) ? members_.at(key).text : "";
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

  std::string subject_;
  std::map<std::string, Member, std::less<>> members_;
};

struct Shapes {
  /// Each block is a unit.
  sl::Model<> model;
  sl::wrap::ByName blocks;

  void add(std::string const& prefix, std::initializer_list<sl::Shape> shapes) {
    for (sl::Shape const& shape : shapes)
      model.add(prefix + '.' + std::to_string(model.tensors().size()), shape, sl::init::Empty{});
  }

  void add_blocks(Index count, std::initializer_list<sl::Shape> shapes) {
    for (Index block = 0; block < count; ++block)
      add(blocks.prefixes.emplace_back(std::to_string(block)), shapes);
  }
};

inline constexpr Index max_layers = 10'000;

inline Shapes gpt2(Config const& config) {
  Index const width = config.size("hidden_size", config.size("n_embd", 768));
  Index const inner = config.size("n_inner", 4 * width);
  Index const vocabulary = config.size("vocab_size", 50257);
  Shapes shapes;
  shapes.add("top",
             {{vocabulary, width}, {config.size("n_positions", 1024), width}, {width}, {width}});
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

inline Shapes llama(Config const& config) {
  Index const width = config.size("hidden_size");
  Index const inner = config.size("intermediate_size");
  Index const vocabulary = config.size("vocab_size");
  Index const heads = config.size("num_attention_heads", {}, width);
  Index const head = config.size("head_dim", width / heads, 1 << 16);
  Index const keys = head * config.size("num_key_value_heads", heads, heads);
  Index const attention_bias =
      config.flag("attention_bias", false) ? heads * head + 2 * keys + width : 0;
  Index const perceptron_bias = config.flag("mlp_bias", false) ? 2 * inner + width : 0;
  Shapes shapes;
  shapes.add("top", {{vocabulary, width}, {width}});
  if (!config.flag("tie_word_embeddings", false)) shapes.add("top", {{vocabulary, width}});
  shapes.add_blocks(config.size("num_hidden_layers", {}, max_layers), {{heads * head, width},
                                                                       {keys, width},
                                                                       {keys, width},
                                                                       {width, heads * head},
                                                                       {inner, width},
                                                                       {inner, width},
                                                                       {width, inner},
                                                                       {width},
                                                                       {width}});
  for (std::string const& block : shapes.blocks.prefixes) {
    if (attention_bias + perceptron_bias > 0)
      shapes.add(block, {{attention_bias + perceptron_bias}});
  }
  return shapes;
}

/// Every floating tensor counts as trained. A name's block ends at its first part that is a number.
inline Shapes from_headers(std::filesystem::path const& path) {
  Shapes shapes;
  sl::TensorFiles const files{path};
  for (sl::StoredTensor const& tensor : files.tensors()) {
    if (!sl::is_training_dtype(tensor.dtype)) continue;
    shapes.model.add(tensor.name, tensor.shape, sl::init::Empty{});
    for (std::size_t start = 0, dot = 0; (dot = tensor.name.find('.', start)) != std::string::npos;
         start = dot + 1) {
      if (dot == start || tensor.name.find_first_not_of("0123456789", start) != dot) continue;
      shapes.blocks.prefixes.push_back(tensor.name.substr(0, dot));
      break;
    }
  }
  if (shapes.model.numel() > 0) return shapes;
  throw sl::FileError('\'' + sl::printable(path.native()),
                      "' has no float32, bfloat16 or float16 weights. Give its config.json.");
}

/// A folder's config.json is used only if it has no weights.
inline Shapes read_shapes(std::filesystem::path path) {
  std::error_code ignored;
  if (is_directory(path, ignored) && exists(path / "config.json", ignored)) {
    auto const is_weights = [](auto const& entry) {
      return entry.path().extension() == ".safetensors";
    };
    if (std::none_of(std::filesystem::directory_iterator{path}, {}, is_weights))
      path /= "config.json";
  }
  bool const is_json = ::strcasecmp(path.extension().c_str(), ".json") == 0;
  if (!is_json || path.native().ends_with(".index.json")) return from_headers(path);
  Config const config{path};
  if (config.text("model_type") == "gpt2") return gpt2(config);
  if (config.text("model_type") == "llama") return llama(config);
  config.refuse("model_type", "\"gpt2\" or \"llama\", or give the model's safetensors folder");
}

}  // namespace plan
