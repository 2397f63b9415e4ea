#pragma once

#include <shardlib/checkpoint/disk/same_model.hpp>
#include <shardlib/checkpoint/disk/store.hpp>
#include <shardlib/checkpoint/format/model_folder.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/core/json.hpp>

#include <fnmatch.h>

#include <array>
#include <set>

namespace shardlib::detail {

/// What one export of a model may have and another lack: a tied output layer, the masks and tables
/// that old versions of transformers saved, and a run's state.
inline bool is_dispensable(std::string const& name) {
  constexpr std::array patterns{"*lm_head.weight", "*.attn.bias", "*.masked_bias",     "*.inv_freq",
                                "*position_ids",   "*.exp_avg*",  "*.momentum_buffer", "*.ema",
                                "*.updates*",      "ema.*",       "loss_scaler.*"};
  return std::ranges::any_of(
      patterns, [&](char const* pattern) { return ::fnmatch(pattern, name.c_str(), 0) == 0; });
}

inline std::optional<std::string> find_other_weights(Store const& old,
                                                     std::span<TensorInFile const> tensors) {
  auto const reversed = [](std::string const& name) {
    return std::string{name.rbegin(), name.rend()} + '.';
  };
  // By their names backwards, so that those with a common end lie together.
  std::map<std::string, TensorInFile const*> fresh;
  for (TensorInFile const& tensor : tensors) {
    if (!is_dispensable(tensor.name)) fresh.emplace(reversed(tensor.name), &tensor);
  }
  auto const counterpart = [&](std::string const& name) -> TensorInFile const* {
    std::string const key = reversed(name);
    if (auto const longer = fresh.lower_bound(key);
        longer != fresh.end() && longer->first.starts_with(key))
      return longer->second;
    for (std::size_t dot = name.find('.'); dot != std::string::npos;
         dot = name.find('.', dot + 1)) {
      if (auto const shorter = fresh.find(reversed(name.substr(dot + 1))); shorter != fresh.end())
        return shorter->second;
    }
    return nullptr;
  };
  std::set<TensorInFile const*> matched;

  for (StoredTensor const& stored : old.tensors()) {
    if (is_dispensable(stored.name)) continue;
    TensorInFile const* const tensor = counterpart(stored.name);
    if (tensor == nullptr) return concat("holds ", quote(stored.name), ", which this model lacks");
    if (tensor->shape != stored.format_shape) {
      return concat("holds ", quote(stored.name), " of shape ", stored.format_shape,
                    ", which here is ", tensor->shape);
    }
    matched.insert(tensor);
  }
  for (TensorInFile const& tensor : tensors) {
    if (!matched.contains(&tensor) && !is_dispensable(tensor.name))
      return concat("holds a model that lacks ", quote(tensor.name));
  }
  return std::nullopt;
}

/// The model's type, and the numbers that give its tensors their meaning. It is empty for other
/// files.
inline std::map<std::string, std::string> identity_in(std::string_view config) {
  std::map<std::string, std::string> identity;
  ignoring_errors([&] {
    walk_json(config, "", [&](JsonValue const& value) {
      if (value.path.size() != 1) return;
      std::string const& key = value.path[0];
      if (key == "model_type") identity[key] = value.text;
      bool const is_size = key.starts_with("n_") || key.starts_with("num_") ||
                           key.ends_with("_size") || key.ends_with("_dim");
      if (is_size && value.kind == JsonValue::Kind::count) identity[key] = concat(value.count);
    });
  });
  return identity;
}

inline std::optional<std::string> find_other_config(std::string_view old, std::string_view fresh) {
  auto theirs = identity_in(old);
  auto ours = identity_in(fresh);
  theirs.try_emplace("model_type");
  ours.try_emplace("model_type");
  for (auto const& [key, value] : theirs) {
    if (!ours.contains(key) || ours[key] == value) continue;
    return concat("has a ", config_name, " whose ", key, " is ", quote(value), ", which here is ",
                  quote(ours[key]));
  }
  return std::nullopt;
}

inline bool is_vocabulary(std::string_view name) {
  return name == "tokenizer.json" || name.starts_with("vocab.") || name == "merges.txt" ||
         name.ends_with(".model") || name.ends_with(".tiktoken");
}

SHARDLIB_BODY std::optional<std::string> find_other_model(Path const& folder,
                                                          std::span<TensorInFile const> tensors,
                                                          SideFiles const& files) {
  std::error_code ignored;
  auto const has_file = [&](std::string_view name) {
    return is_regular_file(folder / name, ignored);
  };
  bool const has_weights = has_file(weights_name) || has_file(index_name);
  try {
    if (auto found = has_weights ? find_other_weights(Store{folder, false}, tensors) : std::nullopt)
      return found;
  } catch (FileError const&) {
    return "holds weights that cannot be read, and so may be another model's";
  }
  for (std::string const& name : list_folder(folder)) {
    bool const is_other_weights =
        name.starts_with("pytorch_model") ||
        (name.starts_with("model-") && name.ends_with(safetensors_suffix));
    if (!has_weights && is_other_weights) return concat("holds the weights ", quote(name));
  }
  for (auto const& [name, content] : files) {
    if (!has_file(name)) continue;
    File const file = File::open(folder / name);
    std::string const old = file.read_text(
        0, std::min<std::uint64_t>(file.size(), std::max(content.size() + 1, max_json_stretch)));
    if (old == content) continue;
    if (auto found = name == config_name ? find_other_config(old, content) : std::nullopt)
      return found;
    if (is_vocabulary(name)) return concat("has another ", quote(name));
    if (!has_weights) return concat("has a ", quote(name), " that is of no earlier export");
  }
  return std::nullopt;
}

}  // namespace shardlib::detail
