#include <shardlib/core/error.hpp>

#include "gpt/model/config.hpp"
#include "lm/model/settings.hpp"

namespace lm::gpt {
namespace {

Settings settings_in(std::filesystem::path const& file) {
  Settings settings{file, "GPT-2"};
  // transformers takes these names too, and prefers them.
  settings.prefer("hidden_size", "n_embd");
  settings.prefer("max_position_embeddings", "n_positions");
  settings.prefer("num_attention_heads", "n_head");
  settings.prefer("num_hidden_layers", "n_layer");
  return settings;
}

Settings fresh_settings(Config const& config, double dropout) {
  constexpr int end_of_text = 50256;
  Setting const separator = config.vocabulary > end_of_text ? Setting{end_of_text} : nullptr;
  return Settings{{{"activation_function", "gelu_new"},
                   {"attn_pdrop", dropout},
                   {"embd_pdrop", dropout},
                   {"resid_pdrop", dropout},
                   {"bos_token_id", separator},
                   {"eos_token_id", separator}}};
}

}  // namespace

std::string describe_arithmetic(Config const& config) {
  return describe({{"layer_norm_epsilon", config.norm_epsilon},
                   {"scale_attn_weights", config.scales_by_head_width},
                   {"scale_attn_by_inverse_layer_idx", config.scales_by_layer},
                   {"tie_word_embeddings", config.tied}});
}

Config read_config(std::filesystem::path const& file) {
  Settings const settings = settings_in(file);
  settings.require_one_of("model_type", {"gpt2"});
  settings.require_one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  settings.require_one_of("add_cross_attention", {false});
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
  Settings const settings =
      original.empty() ? fresh_settings(config, dropout) : settings_in(original);
  return settings.with({{"model_type", "gpt2"},
                        {"architectures", std::vector<std::string>{"GPT2LMHeadModel"}},
                        {"dtype", std::string{to_string(dtype)}},
                        {"torch_dtype", std::string{to_string(dtype)}},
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
}

}  // namespace lm::gpt
