#pragma once

#include <filesystem>
#include <string>

#include "lm/model/sizes.hpp"

namespace lm::gpt {

/// The architecture of a GPT-2. The defaults are those of the model with 124M parameters.
struct Config : Sizes {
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
Arithmetic describe_arithmetic(Config const& config);

/// Reads from a transformers config.json only what decides the tensors' shapes. They may be larger
/// than the engine takes.
/// @throws sl::FileError if it is unreadable.
Config read_sizes(std::filesystem::path const& file);

/// Reads all of it.
/// @throws sl::FileError if it is unreadable, or asks for what the engine does not compute.
Config read_config(std::filesystem::path const& file);

/// Settings that `Config` and the run lack come from `original`, if any.
std::string config_json(Config const& config, RunFacts const& run,
                        std::filesystem::path const& original);

}  // namespace lm::gpt
