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

Settings fresh_settings(Config const& config) {
  constexpr int end_of_text = 50256;
  Setting const separator = config.vocabulary > end_of_text ? Setting{end_of_text} : nullptr;
  return Settings{{{"activation_function", "gelu_new"},
                   {"bos_token_id", separator},
                   {"eos_token_id", separator}}};
}

Config sizes_of(Settings const& settings, SizeLimits const& most) {
  Config config;
  config.vocabulary = settings.size("vocab_size", config.vocabulary, most.vocabulary);
  config.positions = settings.size("n_positions", config.positions, most.positions);
  config.layers = settings.size("n_layer", config.layers, most.layers);
  config.heads = settings.size("n_head", config.heads, most.width);
  config.width = settings.size("n_embd", config.width, most.width);
  config.inner_width = settings.size("n_inner", 4 * config.width, most.inner_width);
  config.tied = settings.flag("tie_word_embeddings", true);
  return config;
}

}  // namespace

Arithmetic describe_arithmetic(Config const& config) {
  return describe({{"layer_norm_epsilon", config.norm_epsilon},
                   {"scale_attn_weights", config.scales_by_head_width},
                   {"scale_attn_by_inverse_layer_idx", config.scales_by_layer},
                   {"tie_word_embeddings", config.tied}});
}

Config read_sizes(std::filesystem::path const& file) {
  Settings const settings = settings_in(file);
  Config const config = sizes_of(settings, planning_limits);
  if (!settings.has("n_head") || config.width % config.heads == 0) return config;
  settings.refuse("n_head", "a divisor of n_embd, " + std::to_string(config.width));
}

Config read_config(std::filesystem::path const& file) {
  Settings const settings = settings_in(file);
  settings.require_one_of("model_type", {"gpt2"});
  settings.require_one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  settings.require_one_of("add_cross_attention", {false});
  Config config = sizes_of(settings, {});
  config.norm_epsilon = settings.positive("layer_norm_epsilon", config.norm_epsilon);
  config.scales_by_head_width = settings.flag("scale_attn_weights", true);
  config.scales_by_layer = settings.flag("scale_attn_by_inverse_layer_idx", false);
  if (config.width % config.heads == 0) return config;
  throw sl::FileError("in '", sl::printable(file.native()), "', n_head ", config.heads,
                      " does not divide n_embd ", config.width, ". Correct one of them.");
}

std::string config_json(Config const& config, RunFacts const& run,
                        std::filesystem::path const& original) {
  SettingList changes{{"model_type", "gpt2"},
                      {"architectures", std::vector<std::string>{"GPT2LMHeadModel"}},
                      {"dtype", std::string{to_string(run.dtype)}},
                      {"torch_dtype", std::string{to_string(run.dtype)}},
                      {"vocab_size", config.vocabulary},
                      {"n_positions", config.positions},
                      {"n_layer", config.layers},
                      {"n_head", config.heads},
                      {"n_embd", config.width},
                      {"n_inner", config.inner_width},
                      {"layer_norm_epsilon", config.norm_epsilon},
                      {"scale_attn_weights", config.scales_by_head_width},
                      {"scale_attn_by_inverse_layer_idx", config.scales_by_layer},
                      {"tie_word_embeddings", config.tied}};
  for (char const* const key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (run.dropout) changes.emplace_back(key, *run.dropout);
  }
  return (original.empty() ? fresh_settings(config) : settings_in(original)).with(changes);
}

}  // namespace lm::gpt
