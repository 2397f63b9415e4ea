#pragma once

#include <shardlib/core/random.hpp>

#include <cstdint>
#include <span>

namespace gpt {

using sl::Index;
using Token = std::int32_t;

/// One rank's micro-batch, in host memory.
struct Batch {
  /// Each sample's `positions` inputs, and then its last target.
  std::span<Token const> tokens{};
  Index positions = 0;
  /// Chooses what dropout drops.
  sl::RandomKey key{};

  [[nodiscard]] Index samples() const { return std::ssize(tokens) / (positions + 1); }
  [[nodiscard]] Index targets() const { return samples() * positions; }
};

/// One position of a batch, as the device reads it.
struct Slot {
  static constexpr std::int32_t none = -1;

  Token input;
  Token target;
  /// Slots with the same input form a chain. One thread sums it, so no atomics are needed.
  std::int32_t next_alike;
  bool starts_chain;
};

}  // namespace gpt
