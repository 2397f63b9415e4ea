#pragma once

#include <shardlib/train/config_parser.hpp>

#include <algorithm>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY ConfigParser::ConfigParser(std::map<std::string, std::string> const& entries) {
  for (auto const& [key, text] : entries) {
    std::string const name = Setting::plain(key);
    if (std::ranges::count(keys, name) == 0) {
      throw UsageError("there is no sharding option ", quote(key), ". Use one of ", join(keys),
                       '.');
    }
    if (given_.emplace(name, text).second) continue;
    throw UsageError("the option ", name, " is given twice. Keep one.");
  }
}

SHARDLIB_BODY ShardingConfig ConfigParser::parse() const {
  ShardingConfig config;
  if (auto const use = find("use")) config.use = use->flag();
  if (auto const offload = find("cpu_offload")) config.cpu_offload = offload->flag();
  parse_precision(config);
  parse_wrapping(config);
  parse_options(config.options);
  parse_savings(config.options);

  return config;
}

SHARDLIB_BODY std::optional<Setting> ConfigParser::find(char const* key, bool takes_null) const {
  auto const found = given_.find(key);
  if (found == given_.end()) return std::nullopt;
  Setting const setting{key, found->second};
  return setting.is_null() && !takes_null ? std::nullopt : std::optional{setting};
}

SHARDLIB_BODY DType ConfigParser::dtype_in(Setting const& setting) {
  return setting.choice<DType>({{"float32 fp32 float", DType::float32},
                                {"bfloat16 bf16", DType::bfloat16},
                                {"float16 fp16 half", DType::float16}});
}

SHARDLIB_BODY void ConfigParser::parse_precision(ShardingConfig& config) const {
  auto const amp = find("use_amp");
  for (auto const& [key, dtype] : {std::pair{"param_dtype", &config.param_dtype},
                                   std::pair{"reduce_dtype", &config.reduce_dtype},
                                   std::pair{"buffer_dtype", &config.options.buffer_dtype}}) {
    if (auto const policy = find("mixed_precision_policy")) *dtype = dtype_in(*policy);
    if (auto const own = find(key)) *dtype = dtype_in(*own);
    if (amp && !amp->flag()) *dtype = DType::float32;
  }
}

SHARDLIB_BODY void ConfigParser::parse_wrapping(ShardingConfig& config) const {
  if (auto const classes = find("block_classes")) config.block_classes = classes->list();
  if (auto const least = find("min_num_params"))
    config.min_num_params = least->count(1, Shape::max_elements);
  auto const per_block = find("per_block");
  bool const is_per_block =
      per_block ? per_block->flag() : !config.block_classes.empty() && !find("min_num_params");
  config.wrap = is_per_block                           ? WrapKind::by_kind
                : per_block && !find("min_num_params") ? WrapKind::none
                                                       : WrapKind::by_size;
  if (auto const policy = find("auto_wrap_policy", true)) {
    config.wrap = policy->choice<WrapKind>(
        {{"size size_based size_based_auto_wrap_policy", WrapKind::by_size},
         {"transformer block transformer_auto_wrap_policy", WrapKind::by_kind},
         {"none", WrapKind::none}});
    if (per_block && is_per_block != (config.wrap == WrapKind::by_kind)) {
      throw UsageError("per_block contradicts auto_wrap_policy. Give one of the two.");
    }
  }
  if (config.wrap != WrapKind::by_kind || !config.block_classes.empty()) return;
  throw UsageError(
      "wrapping by block needs block_classes. Give the kinds that Model::mark was given.");
}

SHARDLIB_BODY void ConfigParser::parse_options(ShardingOptions& options) const {
  constexpr Index most = 1 << 20;
  if (auto const strategy = find("sharding_strategy"))
    options.strategy = parse_strategy(strategy->text());
  if (auto const ranks = find("shard_ranks"))
    options.shard_ranks = static_cast<int>(ranks->count(0, most));
  if (auto const ahead = find("forward_prefetch")) options.forward_prefetch = ahead->flag();
  if (auto const syncs = find("sync_module_states")) options.sync_module_states = syncs->flag();
  if (auto const ignored = find("use_orig_params")) static_cast<void>(ignored->flag());
  if (auto const prefetch = find("backward_prefetch", true)) {
    options.backward_prefetch = prefetch->choice<BackwardPrefetch>(
        {{"before backward_pre pre true", BackwardPrefetch::before},
         {"after backward_post post", BackwardPrefetch::after},
         {"off none false", BackwardPrefetch::off}});
  }
  if (auto const limit = find("limit_all_gathers")) {
    // A pool always has a size, so "no limit" is one that prefetching never fills.
    options.limit_all_gathers = limit->is_number() ? static_cast<int>(limit->count(1, most))
                                : limit->flag()    ? 2
                                                   : 4;
  }
}

SHARDLIB_BODY void ConfigParser::parse_savings(ShardingOptions& options) const {
  auto const codec_in = [](Setting const& setting) {
    return setting.choice<BlockCodec>({{"none off", BlockCodec::none},
                                       {"int8", BlockCodec::int8},
                                       {"fp8", BlockCodec::fp8},
                                       {"int4", BlockCodec::int4}});
  };
  if (auto const dtype = find("master_dtype")) options.master_dtype = dtype_in(*dtype);
  if (auto const dtype = find("gradient_dtype")) options.gradient_dtype = dtype_in(*dtype);
  if (auto const codec = find("gather_codec")) options.gather_codec = codec_in(*codec);
  if (auto const codec = find("gradient_codec")) options.gradient_codec = codec_in(*codec);
  if (auto const ranks = find("ranks_per_host"))
    options.ranks_per_host = static_cast<int>(ranks->count(0, 1 << 20));
  if (auto const keeps = find("host_copy")) options.host_copy = keeps->flag();
}

}  // namespace shardlib::detail
