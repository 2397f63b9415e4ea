#pragma once

#include <shardlib/core/shape.hpp>

#include <algorithm>

namespace gpt {

/// Deals samples out in micro-batches: number m runs on rank m mod W, in round m / W. What a
/// micro-batch holds never depends on W, which is what makes the bits the same on any number.
struct Rounds {
  sl::Range samples;
  sl::Index micro_batch;
  int ranks;

  [[nodiscard]] sl::Index count() const {
    sl::Index const per_round = micro_batch * ranks;
    return (samples.size() + per_round - 1) / per_round;
  }

  [[nodiscard]] sl::Index number(sl::Index round, int rank) const { return round * ranks + rank; }

  /// The last micro-batch may be short, and any after it are empty.
  [[nodiscard]] sl::Range samples_of(sl::Index round, int rank) const {
    sl::Index const first = samples.begin + number(round, rank) * micro_batch;
    return {std::min(first, samples.end), std::min(first + micro_batch, samples.end)};
  }
};

}  // namespace gpt
