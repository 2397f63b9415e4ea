#pragma once

#include <shardlib/fsdp/option_table.hpp>
#include <shardlib/train/setting.hpp>
#include <shardlib/train/sharding_config.hpp>

#include <algorithm>
#include <iterator>
#include <set>

namespace shardlib {
namespace detail {

/// Reads the keys that the table of options lists.
inline void read_options(Settings& settings, ShardingOptions& options) {
  constexpr Index most = 1 << 20;
  // PyTorch has a switch here. A pool always has a size, so "no limit" is one that prefetching
  // never fills.
  if (auto const limit = settings.take("limit_all_gathers")) {
    options.limit_all_gathers = limit->is_number() ? static_cast<int>(limit->count(1, most))
                                : limit->flag()    ? 2
                                                   : 4;
  }
  for_each_option(options, [&]<class T>(Option<T> const& option, T& field) {
    if (option.set_by == SetBy::code) return;
    auto const setting =
        settings.take(option.name == "strategy" ? "sharding_strategy" : option.name);
    if (!setting) return;
    if constexpr (std::is_same_v<T, bool>) {
      field = setting->flag();
    } else if constexpr (std::is_same_v<T, DType>) {
      field = setting->dtype();
    } else if constexpr (std::is_enum_v<T>) {
      field = setting->enumerator(last_choice(field));
    } else {
      field = static_cast<T>(setting->count(0, most));
    }
  });
}

/// Reads the dtypes and the options. Each key counts over the more general ones before it.
inline void read_precision_and_options(Settings& settings, ShardingConfig& config) {
  auto const set_all = [&](DType dtype) {
    config.param_dtype = config.reduce_dtype = config.options.buffer_dtype = dtype;
  };
  auto const amp = settings.take("use_amp");
  if (amp && amp->flag()) config.param_dtype = DType::bfloat16;
  if (auto const policy = settings.take("mixed_precision_policy")) set_all(policy->dtype());
  if (auto const param = settings.take("param_dtype")) config.param_dtype = param->dtype();
  if (auto const reduce = settings.take("reduce_dtype")) config.reduce_dtype = reduce->dtype();
  read_options(settings, config.options);
  // The one exception is the switch that turns mixed precision off.
  if (amp && !amp->flag()) set_all(DType::float32);
}

inline void read_wrapping(Settings& settings, ShardingConfig& config) {
  auto const least = settings.take("min_num_params");
  auto const per_block = settings.take("per_block");
  if (least) config.min_num_params = least->count(1, Shape::max_elements);
  if (auto const classes = settings.take("block_classes")) config.block_classes = classes->list();
  bool const is_per_block = per_block ? per_block->flag() : !config.block_classes.empty() && !least;
  if (auto const policy = settings.take("auto_wrap_policy")) {
    config.wrap = static_cast<WrapKind>(policy->choice({"none", "size", "transformer"}));
    if (per_block && is_per_block != (config.wrap == WrapKind::by_kind))
      throw UsageError("per_block contradicts auto_wrap_policy. Give one of the two.");
  } else if (is_per_block) {
    config.wrap = WrapKind::by_kind;
  } else if (per_block && !least) {
    config.wrap = WrapKind::none;
  }
}

}  // namespace detail

SHARDLIB_BODY Norm parse_norm(std::string_view name) {
  return detail::Setting{"the norm", name}.enumerator(Norm::max);
}

SHARDLIB_BODY ShardingConfig
ShardingConfig::parse(std::map<std::string, std::string> const& entries) {
  detail::Settings settings{entries};
  ShardingConfig config;
  if (auto const shards = settings.take("use")) config.use = shards->flag();
  if (auto const offload = settings.take("cpu_offload")) config.cpu_offload = offload->flag();
  detail::read_precision_and_options(settings, config);
  detail::read_wrapping(settings, config);
  if (auto const type = settings.take("state_dict_type")) {
    // Both triples are in the order of `ViewKind`.
    std::size_t const place = type->choice(
        {"sharded", "local", "full", "sharded_state_dict", "local_state_dict", "full_state_dict"});
    config.state_dict_type = static_cast<ViewKind>(place % 3);
  }
  // Tensors always keep their names and shapes, so either value of this key is honoured.
  if (auto const originals = settings.take("use_orig_params")) static_cast<void>(originals->flag());
  settings.require_all_taken();
  if (config.wrap != WrapKind::by_kind || !config.block_classes.empty()) return config;
  throw UsageError(
      "wrapping by block needs block_classes. Give the kinds that Model::mark was given.");
}

SHARDLIB_BODY std::vector<UnitSpec> ShardingConfig::units(ModelInfo const& model) const {
  if (wrap == WrapKind::none) return {};
  std::vector<std::string> const kinds = marked_kinds(model);
  if (wrap == WrapKind::by_kind) return wrap::ByKind{kinds}.units(model);
  return wrap::BySize{.min_elements = min_num_params, .only = kinds}.units(model);
}

SHARDLIB_BODY std::vector<std::string> ShardingConfig::marked_kinds(ModelInfo const& model) const {
  std::set<std::string> known;
  for (ModelInfo::Mark const& mark : model.marks()) known.insert(mark.kind);
  std::vector<std::string> kinds;
  for (std::string const& wanted : block_classes) {
    std::size_t const before = kinds.size();
    std::ranges::copy_if(known, std::back_inserter(kinds), [&](auto const& kind) {
      return detail::plain_name(kind) == detail::plain_name(wanted);
    });
    if (kinds.size() > before) continue;
    throw UsageError("block_classes has ", detail::quote(wanted),
                     ", but no module is of that kind. ",
                     known.empty() ? "Call Model::mark for each."
                                   : "Use some of " + printable(detail::join(known)) + '.');
  }
  return kinds;
}

}  // namespace shardlib
