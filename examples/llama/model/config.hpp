#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lm/model/sizes.hpp"

namespace lm::llama {

/// How queries and keys turn with their position.
struct Rotation {
  double base = 1e4;
  /// Every frequency is divided by this, unless there are `original_positions`.
  double factor = 1;
  /// Llama 3 divides only the frequencies that turn less than `low_turns` times over these, keeps
  /// those that turn more than `high_turns` times, and blends in between.
  int original_positions = 0;
  double low_turns = 0;
  double high_turns = 0;

  /// In radians for each position, for each pair of a head's columns.
  [[nodiscard]] std::vector<float> frequencies(int head_width) const;
};

/// The architecture of a Llama, a Qwen2, a Qwen3 or a Mixtral.
struct Config : Sizes {
  static constexpr int max_experts = 1 << 10;

  int kv_heads = heads;
  int head_width = width / heads;
  /// The width of the gate, and of what it lets through, in each block's perceptron.
  int inner_width = (8 * width / 3 + 31) / 32 * 32;
  bool has_attention_in_bias = false;
  bool has_attention_out_bias = false;
  bool has_perceptron_biases = false;
  /// Whether each head of the queries and keys is normalised.
  bool has_head_norms = false;
  /// Whether the output layer uses the token embedding as its weight.
  bool tied = true;
  /// How many perceptrons a block chooses from for each token, or 0 if it has just one.
  int experts = 0;
  int experts_per_token = 2;

  // No tensor's shape shows these.
  double norm_epsilon = 1e-5;
  Rotation rotation{};
  /// Looking this token up gives its row no gradient.
  std::optional<int> padding_id{};
  double attention_dropout = 0;
};

/// The settings that no tensor's shape shows, but for the heads and the dropout.
Arithmetic describe_arithmetic(Config const& config);

/// @throws sl::UsageError unless that many ranks can share out the heads.
void require_degree(Config const& config, int tensor_ranks);
/// @throws sl::UsageError unless that many grains can.
void require_grains(Config const& config, int grains);

/// Reads from a transformers config.json only what decides the tensors' shapes. They may be larger
/// than the engine takes.
/// @throws sl::FileError if it is unreadable, or is not of one of the four families.
Config read_sizes(std::filesystem::path const& file);

/// Reads all of it.
/// @throws sl::FileError also if it asks for what the engine does not compute.
Config read_config(std::filesystem::path const& file);

/// The config.json for that run: `original`, or if that is empty a fresh model's.
std::string config_json(Config const& config, RunFacts const& run,
                        std::filesystem::path const& original);

}  // namespace lm::llama
