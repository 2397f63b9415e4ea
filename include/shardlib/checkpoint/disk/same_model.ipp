#pragma once

#include <shardlib/checkpoint/disk/model_folder.hpp>
#include <shardlib/checkpoint/disk/same_model.hpp>
#include <shardlib/checkpoint/disk/tensor_index.hpp>
#include <shardlib/checkpoint/model_files.hpp>
#include <shardlib/core/json.hpp>

#include <set>

namespace shardlib::detail {

/// Whether one export of a model may have a tensor and another lack it: a tied output layer, the
/// masks and tables that old versions of transformers saved, the scales of FP8, and a run's state.
inline bool is_dispensable(std::string const& name) {
  return matches_any(
      name,
      "*lm_head.weight *.attn.bias *.masked_bias *.inv_freq *position_ids *.exp_avg* "
      "*.momentum_buffer *.ema *.updates* ema.* loss_scaler.* *_scale_inv");
}

inline std::optional<std::string> find_other_tensors(TensorIndex const& old,
                                                     std::span<HeaderEntry const> tensors) {
  auto const reversed = [](std::string const& name) {
    return std::string{name.rbegin(), name.rend()} + '.';
  };
  // The new tensors are keyed by their names backwards, so that a prefix does not part them.
  std::map<std::string, HeaderEntry const*> fresh;
  for (HeaderEntry const& tensor : tensors) {
    if (!is_dispensable(tensor.name)) fresh.emplace(reversed(tensor.name), &tensor);
  }
  auto const counterpart = [&](std::string const& name) -> HeaderEntry const* {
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
  std::set<HeaderEntry const*> matched;

  for (StoredTensor const& stored : old.tensors()) {
    if (is_dispensable(stored.name)) continue;
    HeaderEntry const* const tensor = counterpart(stored.name);
    if (tensor == nullptr) return concat("holds ", quote(stored.name), ", which this model lacks");
    if (tensor->shape != stored.format_shape) {
      return concat("holds ", quote(stored.name), " of shape ", stored.format_shape,
                    ", which here is ", tensor->shape);
    }
    matched.insert(tensor);
  }
  for (HeaderEntry const& tensor : tensors) {
    if (!matched.contains(&tensor) && !is_dispensable(tensor.name))
      return concat("holds a model that lacks ", quote(tensor.name));
  }
  return std::nullopt;
}

/// The settings that give a model's tensors their meaning, as text. Others, such as the dropout,
/// may change from one export to the next. It is empty for other files.
inline std::map<std::string, std::string> identity_in(std::string_view config) {
  std::map<std::string, std::string> identity;
  ignoring_errors([&] {
    walk_json(config, "", [&](JsonValue const& value) {
      if (value.path.empty() || (!value.number && value.text.empty()) ||
          !matches_any(value.path[0],
                       "model_type n_* num_* *_size *_dim *activation* hidden_act *_eps *_epsilon "
                       "scale_attn_* "
                       "rope_* tie_word_embeddings *operator similarity inverses"))
        return;
      std::string& text = identity[join(value.path, ".")];
      text += value.kind == JsonValue::Kind::count ? concat(value.count)
              : value.number                       ? concat(*value.number)
                                                   : concat(value.text);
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

inline std::string start_of(Path const& path, std::size_t bytes = max_json_stretch) {
  File const file = File::open(path);
  return file.read_text(0, std::min<std::uint64_t>(file.size(), bytes));
}

/// Finds a file that came with the old weights, and that the new ones would be left beside. One
/// that the user has added since is meant for whatever is exported here.
inline std::optional<std::string> find_leftover(Path const& folder, SideFiles const& files) {
  auto const is_published = [](std::string_view config) {
    return config.find("\"transformers_version\"") != std::string::npos;
  };
  bool const all_came_with_them =
      is_present(folder / config_name) && is_published(start_of(folder / config_name)) &&
      !(files.contains(config_name) && is_published(files.at(config_name)));
  std::error_code ignored;
  auto const exported = last_write_time(
      folder / (is_present(folder / index_name) ? index_name : weights_name), ignored);
  for (std::string const& name : list_model_files(folder)) {
    if (!files.contains(name) &&
        (all_came_with_them || last_write_time(folder / name, ignored) == exported))
      return concat("holds a model with ", quote(name), ", which this one lacks");
  }
  return std::nullopt;
}

/// Looks at the folder's weights, however a reader would choose among them, and at the files that
/// the new ones would replace.
inline std::optional<std::string> find_other_weights(Path const& folder,
                                                     WeightPlan const& weights) {
  std::error_code ignored;
  WeightIndex listed{{std::string{weights_name}, {}}};
  try {
    for (std::string_view const name : {index_name, weights_name}) {
      if (!is_regular_file(folder / name, ignored)) continue;
      if (auto found = find_other_tensors(TensorIndex{folder / name, false}, weights.headers()))
        return found;
      if (name == index_name) listed.merge(read_index(folder / name));
    }
  } catch (FileError const&) {
    return "holds weights that cannot be read, and so may be another model's";
  }
  for (WeightPlan::File const& file : weights.files) {
    if (!listed.contains(file.name) && is_present(folder / file.name))
      return concat("holds the weights ", quote(file.name), ", which no index names");
  }
  return std::nullopt;
}

SHARDLIB_BODY bool is_other_weights(std::string_view name) {
  return matches_any(name,
                     "pytorch_model* model-*.safetensors adapter_model.* consolidated*.safetensors "
                     "consolidated*.pth "
                     "tf_model* flax_model* model.onnx *.gguf");
}

SHARDLIB_BODY std::optional<std::string> find_other_model(Path const& folder,
                                                          WeightPlan const& weights,
                                                          SideFiles const& files,
                                                          bool has_all_files) {
  std::error_code ignored;
  auto const has_file = [&](std::string_view name) {
    return is_regular_file(folder / name, ignored);
  };
  bool const has_weights = has_file(weights_name) || has_file(index_name);
  if (auto found = find_other_weights(folder, weights)) return found;
  for (std::string const& name : list_folder(folder)) {
    if (!has_weights && is_other_weights(name)) {
      return concat("holds the weights ", quote(name),
                    ", which an export does not update, and deletes only if asked");
    }
  }
  for (auto const& [name, content] : files) {
    if (!has_file(name)) continue;
    std::string const old = start_of(folder / name, std::max(content.size() + 1, max_json_stretch));
    if (old == content) continue;
    if (auto found = name == config_name ? find_other_config(old, content) : std::nullopt)
      return found;
    if (is_vocabulary(name)) return concat("has another ", quote(name));
    if (!has_weights) return concat("has a ", quote(name), " that is of no earlier export");
  }
  if (!has_all_files) return std::nullopt;
  if (has_weights) return find_leftover(folder, files);
  if (has_file(config_name) && !files.contains(config_name))
    return concat("has a ", quote(config_name), " that is of no earlier export");
  return std::nullopt;
}

}  // namespace shardlib::detail
