#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/core/dtype.hpp>

#include <filesystem>
#include <string>

namespace gpt {

using sl::Index;

/// The architecture of a GPT-2. The defaults are those of the model with 124M parameters.
struct Config {
  // Within these limits, no size of a tensor overflows.
  static constexpr int max_layers = 1 << 12;
  static constexpr int max_width = 1 << 14;
  static constexpr int max_positions = 1 << 16;
  static constexpr int max_vocabulary = 1 << 20;

  int vocabulary = 50257;
  int positions = 1024;
  int layers = 12;
  int heads = 12;
  int width = 768;
  /// The width inside each block's perceptron.
  int inner_width = 4 * width;
  double norm_epsilon = 1e-5;
  bool scales_by_head_width = true;
  bool scales_by_layer = false;
  /// Whether the output layer uses the token embedding as its weight.
  bool tied = true;

  [[nodiscard]] int head_width() const { return width / heads; }
};

/// The settings that no tensor's shape shows, but for the heads.
std::string describe_arithmetic(Config const& config);

/// Reads a transformers config.json.
/// @throws sl::FileError if it is unreadable, or asks for what the engine does not compute.
Config read_config(std::filesystem::path const& file);

/// The config.json for weights of that dtype. Settings that `Config` lacks come from `original`, if
/// any.
std::string config_json(Config const& config, double dropout, sl::DType dtype,
                        std::filesystem::path const& original);

}  // namespace gpt
