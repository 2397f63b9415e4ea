#pragma once

#include <shardlib/core/config.hpp>
#include <shardlib/core/hash.hpp>

#include <cmath>
#include <cstdint>
#include <string_view>

namespace shardlib {
namespace detail {

struct Words128 {
  std::uint64_t low;
  std::uint64_t high;
};

/// Philox4x32-10 (Salmon and others, 2011).
SHARDLIB_INLINE Words128 philox(Words128 counter, std::uint64_t key) {
  auto const low = [](std::uint64_t word) { return static_cast<std::uint32_t>(word); };
  std::uint32_t x[4] = {low(counter.low), low(counter.low >> 32), low(counter.high),
                        low(counter.high >> 32)};
  std::uint32_t k[2] = {low(key), low(key >> 32)};
  for (int round = 0; round < 10; ++round) {
    std::uint64_t const first = std::uint64_t{0xd2511f53U} * x[0];
    std::uint64_t const second = std::uint64_t{0xcd9e8d57U} * x[2];
    x[0] = low(second >> 32) ^ x[1] ^ k[0];
    x[1] = low(second);
    x[2] = low(first >> 32) ^ x[3] ^ k[1];
    x[3] = low(first);
    k[0] += 0x9e3779b9U;
    k[1] += 0xbb67ae85U;
  }
  return {x[0] | std::uint64_t{x[1]} << 32, x[2] | std::uint64_t{x[3]} << 32};
}

/// Uniform in [0, 1), from the top 24 bits of a random word.
SHARDLIB_INLINE float uniform_from(std::uint64_t word) {
  return static_cast<float>(static_cast<std::int32_t>(word >> 40)) * 0x1p-24F;
}

/// Standard normal, by the Box-Muller transform.
SHARDLIB_INLINE float normal_from(std::uint64_t word) {
  float const radius = ::sqrtf(-2 * ::logf(1 - uniform_from(word)));
  return radius * ::cosf(6.2831853F * uniform_from(word << 32));
}

}  // namespace detail

/// Names an endless sequence of random values, any of which can be computed alone. A value
/// therefore never depends on which rank asks for it.
class RandomKey {
 public:
  RandomKey() = default;
  /// Equal seeds and names give the same sequence in any process. `name` is hashed, and not kept.
  RandomKey(std::uint64_t seed, std::string_view name)
      : seed_{seed}, stream_{detail::hash_text(name)} {}

  /// An independent sequence for each `index`: a step or a micro-batch, say.
  [[nodiscard]] SHARDLIB_INLINE RandomKey fork(Index index) const {
    RandomKey child = *this;
    child.stream_ = draw(index).high;
    return child;
  }

  /// 64 uniform bits. `uniform` and `normal` at the same index are made from them.
  [[nodiscard]] SHARDLIB_INLINE std::uint64_t bits(Index index) const { return draw(index).low; }

  /// Uniform in [0, 1).
  [[nodiscard]] SHARDLIB_INLINE float uniform(Index index) const {
    return detail::uniform_from(bits(index));
  }

  /// Standard normal, by the Box-Muller transform.
  [[nodiscard]] SHARDLIB_INLINE float normal(Index index) const {
    return detail::normal_from(bits(index));
  }

 private:
  [[nodiscard]] SHARDLIB_INLINE detail::Words128 draw(Index index) const {
    return detail::philox({static_cast<std::uint64_t>(index), stream_}, seed_);
  }

  std::uint64_t seed_ = 0;
  std::uint64_t stream_ = 0;
};

}  // namespace shardlib
