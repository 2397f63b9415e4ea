#pragma once

#include <shardlib/fsdp/option_table.hpp>

namespace shardlib::detail {

SHARDLIB_BODY SHARDLIB_NOINLINE std::string describe_options(ShardingOptions const& options) {
  // Under `sync_module_states` rank 0's seed and values serve all ranks, so others' may differ.
  bool const follows_rank_0 = options.sync_module_states;
  std::string text;
  for_each_option(options, [&](auto const& option, auto const& value) {
    if (!follows_rank_0 || option.name != "seed") text += concat(option.name, ' ', value, '\n');
  });
  return text + concat("initial_values ", !follows_rank_0 && options.initial_values != nullptr);
}

}  // namespace shardlib::detail
