#pragma once

#include <shardlib/core/random.hpp>

#include <cstdint>
#include <span>

namespace lm {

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

}  // namespace lm
