#pragma once

#include <shardlib/checkpoint/format/safetensors_format.hpp>

#include <optional>
#include <span>
#include <string>
#include <string_view>

// What a Hugging Face config.json says of block-scaled weights, under "quantization_config".

namespace shardlib::detail {

inline constexpr std::string_view own_config = "the model's config.json";

/// How a config says that its model is quantised, by any method. What it does not say is empty.
struct Quantization {
  bool is_present = false;
  std::string method{};
  std::string format{};

  [[nodiscard]] bool claims_block_scaling() const { return method == "fp8" || method == "mxfp8"; }
  [[nodiscard]] bool is_understood() const { return method.empty() || claims_block_scaling(); }
};

/// An export takes any bytes as its config, so only one that mentions the subject has to parse.
Quantization quantization_of(std::string_view config);

struct ScalingConfig {
  /// It is empty if the config states none.
  std::optional<Shape> tile{};
  /// Whether scales that are stored as U8 are E8M0 exponents.
  bool has_exponent_scales = false;
};

/// Whether these are the rows and columns of a tile, each from 1 to 2^31.
bool is_tile(Shape const& tile);

/// `subject` names the file in errors.
/// @throws FileError for bad JSON, a bad tile, or another method of quantising than ours.
ScalingConfig parse_scaling_config(std::string_view config, std::string_view subject);

/// A config under which transformers loads these tensors, of which some are block-scaled. Give
/// "{}" where the model has none, since nothing else records the tile.
std::string with_scaling(std::string_view config, std::span<HeaderEntry const> tensors,
                         Shape const& tile);

/// The config of plain weights. One that does not claim block scaling keeps its bytes.
std::string without_scaling(std::string_view config);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/format/scaling_config.ipp>
#endif
