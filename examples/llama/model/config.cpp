#include <shardlib/core/error.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "llama/model/config.hpp"
#include "lm/model/settings.hpp"

// Where a setting is absent, the default is that of transformers for the family.

namespace lm::llama {
namespace {

enum class Family : std::uint8_t { llama, qwen2, qwen3, mixtral };

/// What transformers has for a family.
struct Defaults {
  char const* model_class;
  int vocabulary;
  int positions;
  /// Zero is as many as the heads.
  int kv_heads;
  int inner_width;
  double norm_epsilon;
  double rotation_base;
};

constexpr std::array<Defaults, 4> defaults_by_family{{
    {"LlamaForCausalLM", 32000, 2048, 0, 11008, 1e-6, 1e4},
    {"Qwen2ForCausalLM", 151936, 32768, 32, 22016, 1e-6, 1e4},
    {"Qwen3ForCausalLM", 151936, 32768, 32, 22016, 1e-6, 1e4},
    {"MixtralForCausalLM", 32000, 131072, 8, 14336, 1e-5, 1e6},
}};

/// A config may allow more positions than any sample has.
constexpr int max_context = 1 << 30;

Settings settings_in(std::filesystem::path const& file) { return {file, "model"}; }

Family family_of(Settings const& settings) {
  if (!settings.has("model_type"))
    settings.refuse("model_type", R"("llama", "qwen2", "qwen3" or "mixtral")");
  return static_cast<Family>(
      settings.require_one_of("model_type", {"llama", "qwen2", "qwen3", "mixtral"}));
}

Defaults const& defaults_of(Settings const& settings) {
  return defaults_by_family.at(static_cast<std::size_t>(family_of(settings)));
}

int positions_of(Settings const& settings) {
  return settings.size("max_position_embeddings", defaults_of(settings).positions, max_context);
}

void read_experts(Settings settings, Config& config) {
  settings.prefer("num_experts", "num_local_experts");
  config.experts = settings.size("num_local_experts", 8, Config::max_experts);
  config.experts_per_token = settings.size("num_experts_per_tok", 2, config.experts);
}

Config sizes_of(Settings const& settings, SizeLimits const& most) {
  Family const family = family_of(settings);
  Defaults const& defaults = defaults_of(settings);
  Config config{{
      .vocabulary = settings.size("vocab_size", defaults.vocabulary, most.vocabulary),
      .positions = positions_of(settings),
      .layers = settings.size("num_hidden_layers", 32, most.layers),
      .heads = settings.size("num_attention_heads", 32, Sizes::max_width),
      .width = settings.size("hidden_size", 4096, most.width),
  }};
  bool const groups_by_default = defaults.kv_heads > 0 && !settings.is_null("num_key_value_heads");
  config.kv_heads =
      settings.size("num_key_value_heads", groups_by_default ? defaults.kv_heads : config.heads,
                    Sizes::max_width);
  if (config.heads % config.kv_heads != 0) {
    settings.refuse("num_key_value_heads",
                    "a divisor of num_attention_heads, " + std::to_string(config.heads));
  }
  config.head_width = settings.size("head_dim", family == Family::qwen3 ? 128 : config.head_width,
                                    Sizes::max_width);
  config.inner_width = settings.size("intermediate_size", defaults.inner_width, most.inner_width);
  config.has_attention_out_bias = (family == Family::llama || family == Family::qwen3) &&
                                  settings.flag("attention_bias", false);
  config.has_attention_in_bias = family == Family::qwen2 || config.has_attention_out_bias;
  config.has_perceptron_biases = family == Family::llama && settings.flag("mlp_bias", false);
  config.has_head_norms = family == Family::qwen3;
  config.tied = settings.flag("tie_word_embeddings", false);
  if (family == Family::mixtral) read_experts(settings, config);
  return config;
}

/// transformers 4 writes `rope_theta` beside `rope_scaling`, and 5 writes both as
/// `rope_parameters`.
Rotation rotation_of(Settings const& settings, int positions) {
  Settings const scaling = settings.within("rope_scaling");
  Settings const rope = scaling.empty() ? settings.within("rope_parameters") : scaling;
  rope.require_one_of("partial_rotary_factor", {1});
  rope.require_one_of("full_attention", {nullptr});
  double const base = settings.positive("rope_theta", defaults_of(settings).rotation_base);
  Rotation rotation{.base = rope.positive("rope_theta", base)};
  enum Type { plain, linear, llama3 };
  auto const type = rope.require_one_of(rope.has("rope_type") ? "rope_type" : "type",
                                        {"default", "linear", "llama3"});
  if (type == plain) return rotation;
  constexpr double required = 0;
  rotation.factor = rope.positive("factor", required);
  if (type == linear) return rotation;
  char const* const original = "original_max_position_embeddings";
  rotation.original_positions =
      (settings.has(original) ? settings : rope).size(original, positions, max_context);
  rotation.low_turns = rope.positive("low_freq_factor", required);
  rotation.high_turns = rope.positive("high_freq_factor", required);
  if (rotation.high_turns > rotation.low_turns) return rotation;
  rope.refuse("high_freq_factor", "above low_freq_factor");
}

/// How far back attention looks. A Qwen has a window only with `use_sliding_window`, but a Llama's
/// cache always keeps to it.
int window_of(Settings const& settings) {
  Family const family = family_of(settings);
  if (family != Family::llama && family != Family::mixtral) return max_context;
  return settings.size("sliding_window", max_context, max_context);
}

void require_window_over(Settings const& settings, int positions) {
  if (window_of(settings) >= positions) return;
  settings.refuse("sliding_window",
                  "null, or at least the " + std::to_string(positions) + " positions");
}

void refuse_other_routing(Settings const& settings) {
  settings.require_one_of("router_jitter_noise", {0});
  // With these, transformers adds a term to the loss that balances the experts.
  settings.require_one_of("output_router_logits", {false});
}

void refuse_what_is_not_computed(Settings const& settings) {
  for (char const* const key : {"AutoConfig", "AutoModel", "AutoModelForCausalLM"})
    settings.within("auto_map").require_one_of(key, {nullptr});
  if (!settings.within("per_layer_config").empty()) settings.refuse("per_layer_config", "null");
  if (family_of(settings) == Family::mixtral) {
    refuse_other_routing(settings);
  } else {
    require_window_over(settings, positions_of(settings));
  }
  settings.require_one_of("hidden_act", {"silu", "swish"});
  settings.require_one_of("quantization_config", {nullptr});
  settings.require_one_of("partial_rotary_factor", {1});
  settings.require_one_of("rope_interleaved", {false});
  settings.require_one_of("is_causal", {true});
  settings.require_one_of("use_sliding_window", {false});
  for (std::string const& type : settings.names("layer_types")) {
    if (type != "full_attention") settings.refuse("layer_types", "all \"full_attention\"");
  }
}

Settings fresh_settings(Config const& config) {
  SettingList settings{{"model_type", config.experts > 0 ? "mixtral" : "llama"},
                       {"vocab_size", config.vocabulary},
                       {"max_position_embeddings", config.positions},
                       {"num_hidden_layers", config.layers},
                       {"num_attention_heads", config.heads},
                       {"num_key_value_heads", config.kv_heads},
                       {"head_dim", config.head_width},
                       {"hidden_size", config.width},
                       {"intermediate_size", config.inner_width},
                       {"hidden_act", "silu"},
                       {"rms_norm_eps", config.norm_epsilon},
                       {"rope_theta", config.rotation.base},
                       {"tie_word_embeddings", config.tied},
                       {"bos_token_id", nullptr},
                       {"eos_token_id", nullptr}};
  if (config.experts > 0) {
    settings.insert(settings.end(), {{"num_local_experts", config.experts},
                                     {"num_experts_per_tok", config.experts_per_token},
                                     {"sliding_window", nullptr}});
  }
  return Settings{settings};
}

}  // namespace

// In fp32, as transformers does, since a long sample magnifies the last bit of a frequency.
std::vector<float> Rotation::frequencies(int head_width) const {
  std::vector<float> all;
  for (int column = 0; column < head_width; column += 2) {
    float const power = static_cast<float>(column) / static_cast<float>(head_width);
    float const plain = 1 / std::pow(static_cast<float>(base), power);
    double const turns = plain / (2 * std::numbers::pi) * original_positions;
    double const kept = original_positions == 0
                            ? 0
                            : std::clamp((turns - low_turns) / (high_turns - low_turns), 0.0, 1.0);
    all.push_back(static_cast<float>((1 - kept) * plain / factor + kept * plain));
  }
  return all;
}

Arithmetic describe_arithmetic(Config const& config) {
  Rotation const& rotation = config.rotation;
  SettingList settings{{"head_dim", config.head_width},
                       {"rms_norm_eps", config.norm_epsilon},
                       {"rope_theta", rotation.base},
                       {"tie_word_embeddings", config.tied}};
  if (config.padding_id) settings.emplace_back("pad_token_id", *config.padding_id);
  if (config.experts > 0) {
    settings.emplace_back("num_local_experts", config.experts);
    settings.emplace_back("num_experts_per_tok", config.experts_per_token);
  }
  if (rotation.factor != 1) {
    settings.insert(settings.end(),
                    {{"factor", rotation.factor},
                     {"low_freq_factor", rotation.low_turns},
                     {"high_freq_factor", rotation.high_turns},
                     {"original_max_position_embeddings", rotation.original_positions}});
  }
  return describe(settings);
}

void require_degree(Config const& config, int tensor_ranks) {
  if (tensor_ranks > config.kv_heads && tensor_ranks % config.kv_heads != 0) {
    throw sl::UsageError("--tensor ", tensor_ranks, " is more than the model's ", config.kv_heads,
                         " key-value heads, and no multiple of them. Use at most that many, or "
                         "a multiple.");
  }
}

void require_grains(Config const& config, int grains) {
  if (grains <= config.kv_heads) return;
  throw sl::UsageError("--grains ", grains, " is more than the model's ", config.kv_heads,
                       " key-value heads, and a grain holds whole ones. Use at most that many.");
}

Config read_sizes(std::filesystem::path const& file) {
  return sizes_of(settings_in(file), planning_limits);
}

Config read_config(std::filesystem::path const& file) {
  Settings const settings = settings_in(file);
  Config config = sizes_of(settings, {});
  refuse_what_is_not_computed(settings);
  if (config.head_width % 2 != 0) settings.refuse("head_dim", "even");
  config.norm_epsilon = settings.positive("rms_norm_eps", defaults_of(settings).norm_epsilon);
  config.rotation = rotation_of(settings, config.positions);
  // A Mixtral's window changes nothing in samples that are no longer than it.
  config.positions = std::min(config.positions, window_of(settings));
  config.attention_dropout = settings.fraction("attention_dropout", 0);
  if (settings.has("pad_token_id")) {
    // PyTorch counts a negative one from the end.
    int const id = settings.integer("pad_token_id", 0, -config.vocabulary, config.vocabulary - 1);
    config.padding_id = id < 0 ? id + config.vocabulary : id;
  }
  return config;
}

std::string config_json(Config const& config, RunFacts const& run,
                        std::filesystem::path const& original) {
  Settings const settings = original.empty() ? fresh_settings(config) : settings_in(original);
  // A run that is resumed without --init may have longer samples than it had.
  int const positions = std::max(positions_of(settings), run.positions);
  require_window_over(settings, family_of(settings) == Family::mixtral ? run.positions : positions);
  return settings.with(
      {{"max_position_embeddings", positions},
       {"architectures", std::vector<std::string>{defaults_of(settings).model_class}},
       {"dtype", std::string{to_string(run.dtype)}},
       {"torch_dtype", std::string{to_string(run.dtype)}}});
}

}  // namespace lm::llama
