#pragma once

#include <shardlib/checkpoint/format/scaled_tiles.hpp>
#include <shardlib/checkpoint/format/scaling_config.hpp>
#include <shardlib/core/json.hpp>
#include <shardlib/core/json_tree.hpp>

#include <algorithm>
#include <set>
#include <vector>

namespace shardlib::detail {

inline constexpr char const* quantization_key = "quantization_config";
inline constexpr Index longest_tile_side = Index{1} << 31;

inline Json parse_model_config(std::string_view config, std::string_view subject) {
  require_fit_for_tree(config, subject);
  Json root = Json::parse(config.begin(), config.end());
  if (root.is_object()) return root;
  throw FileError(subject, " is not a JSON object. Mend or replace the file.");
}

/// The value of a key, or null, as it is for anything but an object.
inline Json const& member_of(Json const& object, char const* key) {
  static Json const absent;
  auto const found = object.find(key);
  return found == object.end() ? absent : *found;
}

/// A model that has more than text may keep it with the settings of its text part.
inline Json const& quantization_in(Json const& root) {
  Json const& own = member_of(root, quantization_key);
  return own.is_null() ? member_of(member_of(root, "text_config"), quantization_key) : own;
}

inline void erase_quantization(Json& root) {
  root.erase(quantization_key);
  if (member_of(root, "text_config").is_object()) root["text_config"].erase(quantization_key);
}

inline Quantization summary_of(Json const& quantization) {
  auto const text_of = [&](char const* key) {
    Json const& value = member_of(quantization, key);
    return value.is_string() ? value.get<std::string>() : std::string{};
  };
  return {!quantization.is_null(), text_of("quant_method"), text_of("fmt")};
}

SHARDLIB_BODY Quantization quantization_of(std::string_view config) {
  if (config.find(quantization_key) == config.npos) return {};
  Json const root = parse_model_config(config, own_config);
  return summary_of(quantization_in(root));
}

SHARDLIB_BODY bool is_tile(Shape const& tile) {
  auto const is_side = [](Index side) { return side >= 1 && side <= longest_tile_side; };
  return tile.ndim() == 2 && std::ranges::all_of(tile, is_side);
}

SHARDLIB_BODY ScalingConfig parse_scaling_config(std::string_view config,
                                                 std::string_view subject) {
  Json const root = parse_model_config(config, subject);
  Json const& quantization = quantization_in(root);
  auto const shown = [](Json const& value) { return value.dump(-1, ' ', true).substr(0, 80); };
  if (!quantization.is_null() && !quantization.is_object()) {
    throw FileError(subject, " has a ", quantization_key,
                    " that is not an object. Mend or replace the file.");
  }
  Json const& method = member_of(quantization, "quant_method");
  if (!method.is_null() && !summary_of(quantization).claims_block_scaling()) {
    throw FileError(subject, " has the quant_method ", shown(method),
                    R"(, and only "fp8" and "mxfp8" are understood. Read the weights as uint8, )",
                    "and apply the scales yourself.");
  }
  ScalingConfig result{.has_exponent_scales =
                           method == "mxfp8" || member_of(quantization, "scale_fmt") == "ue8m0"};
  Json const& sides = member_of(quantization, "weight_block_size");
  if (sides.is_null()) return result;
  auto const side = [&](std::size_t i) {
    return sides[i].is_number_unsigned() ? std::max<Index>(sides[i].get<Index>(), 0) : 0;
  };
  Shape const tile = sides.is_array() && sides.size() == 2 ? Shape{side(0), side(1)} : Shape{};
  if (!is_tile(tile)) {
    throw FileError(subject, " has the weight_block_size ", shown(sides),
                    ". Give two whole numbers from 1 to 2^31, such as [128, 128].");
  }
  result.tile = tile;
  return result;
}

/// The modules whose matrices are plain. transformers expects scales for any linear layer that is
/// not listed.
inline std::vector<std::string> plain_modules(std::span<HeaderEntry const> tensors) {
  std::set<std::string> plain{"lm_head"};  // a tied one is not among the tensors
  std::set<std::string> scaled;
  std::set<std::string> scaled_backwards;
  for (HeaderEntry const& tensor : tensors) {
    std::string const name = tensor.name.substr(0, tensor.name.rfind('.'));
    if (tensor.format_dtype == codes_dtype) {
      scaled.insert(name);
      scaled_backwards.emplace(name.rbegin(), name.rend());
    } else if (tensor.shape.ndim() >= 2 && !tensor.name.ends_with(scales_suffix)) {
      plain.insert(name);
    }
  }
  auto const begins_one_of = [](std::set<std::string> const& names, std::string const& start) {
    auto const next = names.lower_bound(start);
    return next != names.end() && next->starts_with(start);
  };
  std::vector<std::string> patterns;
  for (std::string const& name : plain) {
    if (scaled.contains(name)) continue;
    // transformers matches either end of a name, so "mlp.gate" would take in "mlp.gate_proj".
    bool const is_ambiguous = begins_one_of(scaled, name) ||
                              begins_one_of(scaled_backwards, {name.rbegin(), name.rend()});
    patterns.push_back(is_ambiguous ? name + '$' : name);
  }
  return patterns;
}

SHARDLIB_BODY std::string with_scaling(std::string_view config,
                                       std::span<HeaderEntry const> tensors, Shape const& tile) {
  Json root = parse_model_config(config, own_config);
  erase_quantization(root);
  Json& quantization = root[quantization_key];
  quantization["quant_method"] = "fp8";
  quantization["fmt"] = "e4m3";
  quantization["activation_scheme"] = "dynamic";
  quantization["weight_block_size"] = Json::array({tile[0], tile[1]});
  Json& modules = quantization["modules_to_not_convert"] = Json::array();
  for (std::string const& pattern : plain_modules(tensors)) {
    static_cast<void>(json_string(pattern));  // it refuses a name that is not UTF-8
    modules.push_back(pattern);
  }
  return root.dump(2) + '\n';
}

SHARDLIB_BODY std::string without_scaling(std::string_view config) {
  if (!quantization_of(config).claims_block_scaling()) return std::string{config};
  Json root = parse_model_config(config, own_config);
  erase_quantization(root);
  return root.dump(2) + '\n';
}

}  // namespace shardlib::detail
