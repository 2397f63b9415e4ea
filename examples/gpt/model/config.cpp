#include <shardlib/core/error.hpp>

#include <nlohmann/json.hpp>

#include <fstream>

#include "gpt/model/config.hpp"

namespace gpt {
namespace {

using Json = nlohmann::json;

/// A config.json. An absent or null setting has transformers' default.
class Settings {
 public:
  explicit Settings(std::filesystem::path const& file) : name_{sl::printable(file.native())} {
    std::ifstream stream{file};
    if (std::error_code ignored; !stream || !is_regular_file(file, ignored)) {
      throw sl::FileError("cannot read '", name_,
                          "'. Give --init a transformers folder, with config.json and weights.");
    }
    if (file_size(file) > max_mib << 20) refuse_past_limit(max_mib, " MiB");
    try {
      json_ = Json::parse(stream);
    } catch (Json::exception const& error) {
      throw sl::FileError("'", name_, "' is not a JSON object: ", excerpt(error.what()),
                          ". Mend it.");
    }
    require_shallow(json_, 0);
    if (!json_.is_object()) {
      throw sl::FileError("'", name_, "' is not a JSON object. Download or export it again.");
    }
    // transformers takes these names too, and prefers them.
    for (auto const& [other, own] : {std::pair{"hidden_size", "n_embd"},
                                     {"max_position_embeddings", "n_positions"},
                                     {"num_attention_heads", "n_head"},
                                     {"num_hidden_layers", "n_layer"}}) {
      if (json_.contains(other)) json_[own] = Json(json_[other]);
    }
  }

  [[nodiscard]] Json const& json() const { return json_; }

  [[nodiscard]] int size(char const* key, int fallback, int limit) const {
    Json const value = get(key, fallback);
    if (value.is_number_integer() && value >= 1 && value <= limit) return value.get<int>();
    refuse(key, "a whole number from 1 to " + std::to_string(limit));
  }

  [[nodiscard]] double positive(char const* key, double fallback) const {
    Json const value = get(key, fallback);
    if (value.is_number() && value > 0) return value.get<double>();
    refuse(key, "a number above 0");
  }

  [[nodiscard]] bool flag(char const* key, bool fallback) const {
    Json const value = get(key, fallback);
    if (value.is_boolean()) return value.get<bool>();
    refuse(key, "true or false");
  }

  /// The first of `supported` is the default.
  void require_one_of(char const* key, Json const& supported) const {
    Json const value = get(key, supported.front());
    if (std::find(supported.begin(), supported.end(), value) != supported.end()) return;
    refuse(key, supported.size() == 1 ? supported.front().dump() : "one of " + supported.dump());
  }

 private:
  static constexpr int max_mib = 1;
  /// Copying and printing a value recurse.
  static constexpr int max_depth = 32;

  static std::string excerpt(std::string_view text) { return sl::printable(text.substr(0, 300)); }

  [[noreturn]] void refuse_past_limit(int limit, char const* unit) const {
    throw sl::FileError("'", name_, "' is past the limit of ", limit, unit,
                        ". Check that it is the right file.");
  }

  void require_shallow(Json const& value, int depth) const {  // NOLINT(misc-no-recursion)
    if (!value.is_structured()) return;
    if (depth == max_depth) refuse_past_limit(max_depth, " levels of nesting");
    for (Json const& member : value) require_shallow(member, depth + 1);
  }

  [[nodiscard]] Json get(char const* key, Json const& fallback) const {
    auto const found = json_.find(key);
    return found == json_.end() || found->is_null() ? fallback : *found;
  }

  [[noreturn]] void refuse(char const* key, std::string const& expected) const {
    std::string const found = std::string{key} + " is " + excerpt(get(key, nullptr).dump());
    throw sl::FileError("in '", name_, "', ", found, ". Use a GPT-2 in which it is ", expected,
                        '.');
  }

  std::string name_;
  Json json_;
};

Json fresh_settings(Config const& config, double dropout) {
  constexpr int end_of_text = 50256;
  Json const separator = config.vocabulary > end_of_text ? Json(end_of_text) : Json(nullptr);
  return {{"activation_function", "gelu_new"},
          {"attn_pdrop", dropout},
          {"embd_pdrop", dropout},
          {"resid_pdrop", dropout},
          {"bos_token_id", separator},
          {"eos_token_id", separator}};
}

}  // namespace

std::string describe_arithmetic(Config const& config) {
  return Json{{"layer_norm_epsilon", config.norm_epsilon},
              {"scale_attn_weights", config.scales_by_head_width},
              {"scale_attn_by_inverse_layer_idx", config.scales_by_layer},
              {"tie_word_embeddings", config.tied}}
      .dump();
}

Config read_config(std::filesystem::path const& file) {
  Settings const settings{file};
  settings.require_one_of("model_type", Json::array({"gpt2"}));
  settings.require_one_of("activation_function",
                          Json::array({"gelu_new", "gelu_pytorch_tanh", "gelu_fast"}));
  settings.require_one_of("add_cross_attention", Json::array({false}));
  Config config;
  config.vocabulary = settings.size("vocab_size", config.vocabulary, Config::max_vocabulary);
  config.positions = settings.size("n_positions", config.positions, Config::max_positions);
  config.layers = settings.size("n_layer", config.layers, Config::max_layers);
  config.heads = settings.size("n_head", config.heads, Config::max_width);
  config.width = settings.size("n_embd", config.width, Config::max_width);
  config.inner_width = settings.size("n_inner", 4 * config.width, 4 * Config::max_width);
  config.norm_epsilon = settings.positive("layer_norm_epsilon", config.norm_epsilon);
  config.scales_by_head_width = settings.flag("scale_attn_weights", true);
  config.scales_by_layer = settings.flag("scale_attn_by_inverse_layer_idx", false);
  config.tied = settings.flag("tie_word_embeddings", true);
  if (config.width % config.heads == 0) return config;
  throw sl::FileError("in '", sl::printable(file.native()), "', n_head ", config.heads,
                      " does not divide n_embd ", config.width, ". Correct one of them.");
}

std::string config_json(Config const& config, double dropout, sl::DType dtype,
                        std::filesystem::path const& original) {
  Json json = original.empty() ? fresh_settings(config, dropout) : Settings{original}.json();
  json.update({{"model_type", "gpt2"},
               {"architectures", Json::array({"GPT2LMHeadModel"})},
               {"dtype", to_string(dtype)},
               {"torch_dtype", to_string(dtype)},
               {"vocab_size", config.vocabulary},
               {"n_positions", config.positions},
               {"n_layer", config.layers},
               {"n_head", config.heads},
               {"n_embd", config.width},
               {"n_inner", config.inner_width},
               {"layer_norm_epsilon", config.norm_epsilon},
               {"scale_attn_weights", config.scales_by_head_width},
               {"scale_attn_by_inverse_layer_idx", config.scales_by_layer},
               {"tie_word_embeddings", config.tied}});
  return json.dump(2) + '\n';
}

}  // namespace gpt
