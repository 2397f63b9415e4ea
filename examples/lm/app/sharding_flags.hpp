#pragma once

#include <shardlib/train/sharding_config.hpp>

#include <map>
#include <string>
#include <vector>

#include "common/flags.hpp"
#include "lm/model/sizes.hpp"

namespace lm {

/// The flags that say how a model is sharded, which the trainers and shardlib-plan have alike.
class ShardingFlags {
 public:
  /// The headings that they stand under.
  static constexpr char const* sharding_group = "Sharding";
  static constexpr char const* savings_group = "Less memory and traffic";

  /// `flags` refers to this object from now on.
  void declare(examples::Flags& flags) {
    declare_sharding(flags);
    declare_savings(flags);
  }

  /// What they say, once `flags` has been read.
  [[nodiscard]] sl::ShardingConfig config(examples::Flags const& flags) const {
    std::map<std::string, std::string> settings = settings_;
    settings["auto_wrap_policy"] = wrap_ == "block" ? "transformer" : wrap_;
    settings["block_classes"] = block_kind;
    sl::ShardingConfig config = sl::ShardingConfig::parse(settings);
    config.min_num_params = min_num_params_;
    config.cpu_offload = flags.given("--cpu-offload");
    config.options.shard_ranks = shard_ranks_;
    config.options.forward_prefetch = !flags.given("--no-forward-prefetch");
    config.options.limit_all_gathers = live_units_;
    config.options.copying_gather = flags.given("--copying-gather");
    config.options.host_copy = flags.given("--host-copy");
    if (flags.given("--min-num-params") && config.wrap != sl::WrapKind::by_size) {
      throw sl::UsageError("--min-num-params is for wrapping by size. Add --wrap size.");
    }
    return config;
  }

  [[nodiscard]] sl::DType state_dtype() const { return sl::parse_dtype(state_dtype_); }

 private:
  void declare_sharding(examples::Flags& flags) {
    flags.begin_group(sharding_group);
    std::vector<std::string> const dtypes{"float32", "bfloat16", "float16"};
    flags.choice("--strategy", setting("sharding_strategy", "full_shard"),
                 {"full_shard", "shard_grad_op", "no_shard", "hybrid_shard"}, "What is sharded");
    flags
        .number("--shard-ranks", shard_ranks_, 1, 1 << 20,
                "Ranks to a replica under hybrid_shard; by default a host's")
        ->default_str("");
    flags.choice("--param-dtype", setting("param_dtype", "float32"), dtypes, "For compute");
    flags.choice("--reduce-dtype", setting("reduce_dtype", "float32"), dtypes,
                 "For sums of gradients across ranks");
    flags.choice("--wrap", wrap_, {"block", "size", "none"}, "Which blocks are units");
    flags.number("--min-num-params", min_num_params_, Index{1}, sl::Shape::max_elements,
                 "For --wrap size");
    flags.choice("--backward-prefetch", setting("backward_prefetch", "before"),
                 {"before", "after", "off"}, "When the next unit is gathered");
    flags.flag("--no-forward-prefetch", "Gather each unit only when forward needs it");
    flags.number("--limit-all-gathers", live_units_, 1, 1 << 20,
                 "Units that can be gathered at once");
    flags.flag("--cpu-offload",
               "On GPUs, keep weights, gradients and optimizer state in host memory");
    flags.flag("--copying-gather", "Copy gathered weights on CPUs too, for hosts with NUMA nodes");
  }

  void declare_savings(examples::Flags& flags) {
    flags.begin_group(savings_group);
    std::vector<std::string> const dtypes{"float32", "bfloat16"};
    flags.choice("--master-dtype", setting("master_dtype", "float32"), dtypes,
                 "With bfloat16 parameters, bfloat16 keeps no master copy");
    flags.choice("--gradient-dtype", setting("gradient_dtype", "float32"), dtypes,
                 "Of the gradient shards");
    flags.choice("--state-dtype", state_dtype_, dtypes, "Of the optimizer's moments");
    flags.choice("--gather-codec", setting("gather_codec", "none"), {"none", "int8", "fp8"},
                 "How weights travel");
    flags.choice("--gradient-codec", setting("gradient_codec", "none"), {"none", "int8", "int4"},
                 "How gradients travel");
    flags.flag("--host-copy", "Keep gathered weights within each host for backward");
  }

  /// The target of a choice that is passed on as text, to `ShardingConfig`.
  std::string& setting(char const* key, char const* preset) { return settings_[key] = preset; }

  std::map<std::string, std::string> settings_;
  std::string state_dtype_ = "float32";
  std::string wrap_ = "block";
  Index min_num_params_ = sl::ShardingConfig{}.min_num_params;
  int shard_ranks_ = 0;
  int live_units_ = sl::ShardingOptions{}.limit_all_gathers;
};

}  // namespace lm
