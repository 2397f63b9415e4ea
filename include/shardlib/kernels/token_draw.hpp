#pragma once

#include <shardlib/core/random.hpp>
#include <shardlib/kernels/tokens.hpp>

#include <cmath>
#include <cstdint>

// The largest of the logits, after each has had Gumbel noise added, is a draw from their softmax.
// The noise is keyed by row and id, so the draw does not depend on who holds which.

namespace shardlib::detail {

/// The best id so far. The lowest wins a tie, and a NaN beats them all.
struct Candidate {
  static constexpr std::int32_t none = -1;

  /// The score's bits, made to order as it does. It starts as minus infinity.
  std::uint32_t order = 0x007fffffU;
  std::int32_t id = none;

  SHARDLIB_INLINE static Candidate of(float score, Index id) {
    auto bits = bit_cast<std::uint32_t>(score);
    if ((bits & 0x7fffffffU) > 0x7f800000U) return {0xffffffffU, none};
    make_ordered(bits);
    return {bits, static_cast<std::int32_t>(id)};
  }

  SHARDLIB_INLINE void meet(Candidate const& other) {
    if (other.order > order || (other.order == order && other.id < id)) *this = other;
  }
};

struct NominateInTiles {
  HeldIds vocabulary;
  FloatArray logits;
  Index pitch;
  Tiles tiles;
  float temperature;
  RandomKey key;
  Candidate* candidates;

  /// The noise costs far more than the loads, so a lane takes one logit at a time.
  [[nodiscard]] SHARDLIB_INLINE static bool is_aligned() { return false; }

  template <class Pack>
  SHARDLIB_INLINE void row(Index tile) const {
    using Threads = ThreadsOf<Pack>;
    Index const token = tiles.row_of(tile);
    Range const columns = tiles.columns_of(tile);
    RandomKey const of_token = key.fork(token);
    PerLane<Candidate, Threads> own;
    Threads::each_lane([&](int lane) {
      for (Index column = columns.begin + lane; column < columns.end; column += Threads::size()) {
        Index const id = vocabulary.held.begin + column;
        float const noise = temperature == 0 ? 0 : gumbel(of_token.bits(id));
        ScalarPack const logit = ScalarPack::load(logits, token * pitch + column);
        own[lane].meet(Candidate::of((logit + ScalarPack{noise} * temperature).sum(), id));
      }
    });
    Candidate const best = fold_lanes(own, [](Candidate one, Candidate const& other) {
      one.meet(other);
      return one;
    });
    once<Pack>([&] { candidates[tile] = best; });
  }

  /// A float's 24 bits would cut off the tail that lets a rare id win.
  SHARDLIB_INLINE static float gumbel(std::uint64_t bits) {
    double const uniform = static_cast<double>(bits >> 11 | 1U) * 0x1p-53;
    return static_cast<float>(-::log(-::log(uniform)));
  }
};

struct ChooseCandidates {
  /// [grains, rows, tiles_per_row]
  Candidate const* candidates;
  int grains;
  Index rows;
  Index tiles_per_row;
  void* ids;
  bool are_wide;

  SHARDLIB_HOST_DEVICE void operator()(Index row) const {
    Candidate best;
    for (int grain = 0; grain < grains; ++grain) {
      for (Index tile = 0; tile < tiles_per_row; ++tile)
        best.meet(candidates[(grain * rows + row) * tiles_per_row + tile]);
    }
    if (are_wide) {
      static_cast<std::int64_t*>(ids)[row] = best.id;
    } else {
      static_cast<std::int32_t*>(ids)[row] = best.id;
    }
  }
};

}  // namespace shardlib::detail
