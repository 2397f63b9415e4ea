#pragma once

#include <shardlib/checkpoint/format/held_codes.hpp>
#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/checkpoint/format/scaling_config.hpp>

#include <algorithm>
#include <map>

namespace shardlib::detail {

inline bool is_byte_weight(HeaderEntry const& tensor) {
  return (tensor.dtype == DType::uint8 || tensor.dtype == DType::int8) &&
         tensor.shape.ndim() >= 2 && tensor.name.ends_with("weight");
}

[[noreturn]] inline void refuse_held_bytes(HeaderEntry const& tensor, std::string const& cause) {
  throw UsageError(quote(tensor.name), " is uint8, and its dtype in the model's files cannot be ",
                   "known: ", cause, ". Bytes are written as FP8 only if they have a tensor NAME",
                   scales_suffix, " that fits the quantization_config of the model's config.json. ",
                   "Give that file and those scales, or hold the weights as floats.");
}

/// Returns the tile.
inline Shape label_with_scales(HeaderEntry& codes, HeaderEntry& scales, std::string_view config,
                               std::optional<Shape> const& view_tile) {
  Quantization const stated = quantization_of(config);
  if (!stated.is_understood())
    refuse_held_bytes(codes, concat("the quant_method is ", quote(stated.method)));
  if (!stated.format.empty() && stated.format != "e4m3")
    refuse_held_bytes(codes, concat("the fmt is ", quote(stated.format)));
  ScalingConfig const scaling =
      stated.is_present ? parse_scaling_config(config, own_config) : ScalingConfig{};
  Shape const tile = scaling.tile.value_or(view_tile.value_or(usual_tile()));
  if (view_tile.value_or(tile) != tile)
    refuse_held_bytes(codes, concat("its tile is ", tile, ", and the view's is ", *view_tile));
  if (codes.shape.ndim() < 2 || scales.shape != scales_box(Box::whole(codes.shape), tile).sizes) {
    refuse_held_bytes(codes, concat("scales of shape ", scales.shape, " do not fit its shape ",
                                    codes.shape, " in tiles of ", tile));
  }
  // A view rewrites the config, which then says nothing of exponents.
  if (scales.format_dtype == "U8" && scaling.has_exponent_scales && !view_tile) {
    if (stated.method != "mxfp8") scales.format_dtype = "F8_E8M0";
  } else if (!is_floating(scales.dtype.value_or(DType::uint8))) {
    refuse_held_bytes(codes, concat("its scales are ", scales.format_dtype,
                                    ", and the config would not have the scale_fmt \"ue8m0\""));
  }
  codes.format_dtype = codes_dtype;
  return tile;
}

SHARDLIB_BODY std::optional<Shape> label_held_codes(std::span<WeightEntry> entries,
                                                    std::string_view config,
                                                    std::optional<Shape> const& view_tile) {
  std::map<std::string, HeaderEntry*> by_name;
  for (WeightEntry& entry : entries) by_name.emplace(entry.header.name, &entry.header);
  std::optional<Shape> held_tile;
  for (auto const& [name, tensor] : by_name) {
    if (tensor->format_dtype != "U8") continue;
    if (auto const scales = by_name.find(concat(name, scales_suffix)); scales != by_name.end()) {
      held_tile = label_with_scales(*tensor, *scales->second, config, view_tile);
    } else if (by_name.contains(name + "_scale") || name.ends_with("weight_scale")) {
      if (quantization_of(config).is_present)
        refuse_held_bytes(*tensor, "the model's scales follow another convention");
    } else if (is_byte_weight(*tensor) && quantization_of(config).claims_block_scaling()) {
      refuse_held_bytes(*tensor, "the config says FP8, but it has no scales");
    }
  }
  if (view_tile) return view_tile;
  return held_tile && !quantization_of(config).is_present ? held_tile : std::nullopt;
}

SHARDLIB_BODY HeaderEntry const* find_quantized(std::span<HeaderEntry const> tensors) {
  auto const found = std::ranges::find_if(tensors, [](HeaderEntry const& tensor) {
    return tensor.name.ends_with(scales_suffix) || tensor.name.ends_with("weight_scale") ||
           tensor.format_dtype.starts_with("F8_") || is_byte_weight(tensor);
  });
  return found == tensors.end() ? nullptr : &*found;
}

}  // namespace shardlib::detail
