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

/// Folds a word into a running hash, so that every bit of either reaches every bit of the result.
SHARDLIB_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15U + 1;
  hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93U;
  return hash ^ hash >> 32;
}

}  // namespace shardlib::detail
