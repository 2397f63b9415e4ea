#pragma once

#include <shardlib/train/config.hpp>
#include <shardlib/train/config_parser.hpp>

namespace shardlib {

SHARDLIB_BODY ShardingConfig
ShardingConfig::parse(std::map<std::string, std::string> const& entries) {
  return detail::ConfigParser{entries}.parse();
}

}  // namespace shardlib
