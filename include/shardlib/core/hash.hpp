#pragma once

#include <shardlib/core/config.hpp>

#include <cstdint>
#include <string_view>

namespace shardlib::detail {

/// 64-bit FNV-1a. Random keys are derived with it, so it can never change.
constexpr std::uint64_t hash_text(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325U;
  for (char const c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3U;
  return hash;
}

}  // namespace shardlib::detail
