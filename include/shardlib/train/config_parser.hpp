#pragma once

#include <shardlib/train/setting.hpp>
#include <shardlib/train/sharding_config.hpp>

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace shardlib::detail {

class ConfigParser {
 public:
  explicit ConfigParser(std::map<std::string, std::string> const& entries);
  [[nodiscard]] ShardingConfig parse() const;

 private:
  // clang-format off
  static constexpr std::array<std::string_view, 24> keys{
      "use", "sharding_strategy", "shard_ranks", "param_dtype", "reduce_dtype", "buffer_dtype",
      "mixed_precision_policy", "use_amp", "per_block", "block_classes", "auto_wrap_policy",
      "min_num_params", "cpu_offload", "backward_prefetch", "forward_prefetch", "limit_all_gathers",
      "sync_module_states", "use_orig_params", "master_dtype", "gradient_dtype", "gather_codec",
      "gradient_codec", "ranks_per_host", "host_copy"};
  // clang-format on

  /// A null leaves the default, except where PyTorch gives `None` a meaning.
  [[nodiscard]] std::optional<Setting> find(char const* key, bool takes_null = false) const;
  static DType dtype_in(Setting const& setting);

  /// The policy sets all three dtypes, and each one's own key then counts over it.
  void parse_precision(ShardingConfig& config) const;
  void parse_wrapping(ShardingConfig& config) const;
  void parse_options(ShardingOptions& options) const;
  void parse_savings(ShardingOptions& options) const;

  std::map<std::string, std::string> given_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/train/config_parser.ipp>
#endif
