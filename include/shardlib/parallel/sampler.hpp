#pragma once

#include <shardlib/core/random.hpp>
#include <shardlib/kernels/token_draw.hpp>
#include <shardlib/parallel/vocabulary.hpp>
#include <shardlib/parallel/workspace.hpp>

#include <cstddef>

namespace shardlib {

/// For `SplitSampler::draw`. Every rank gives the same temperature and key.
struct DrawOptions {
  /// The logits are divided by it. At 0 the largest wins, and of equal ones the lowest id.
  float temperature = 0;
  RandomKey key{};  ///< Fork it for each draw.
  /// The elements from one row of logits to the next on this rank, or 0 for its share.
  Index pitch = 0;
};

/// The memory that a `SplitSampler` takes on each of `ranks`.
[[nodiscard]] inline std::size_t sampler_bytes(SplitVocabulary const& vocabulary, int ranks) {
  detail::LargestShare const largest{vocabulary, ranks};
  return detail::buffer_bytes<detail::Candidate>(largest.tiles_per_grain() * largest.grains *
                                                 vocabulary.max_tokens * ranks);
}

/// Chooses tokens from logits whose columns are split over the ranks of one axis, without gathering
/// them. Equal logits give the same ids on every rank, at every degree. Move-only, and for one
/// thread at a time.
template <class Place = Cpu>
class SplitSampler {
 public:
  /// Collective. The host waits.
  SplitSampler(Group<Place> const& group, SplitVocabulary const& vocabulary);

  /// Collective, in the order of `stream`. Writes an id of 32 or 64 bits for each row of `logits`,
  /// drawn from the row's softmax. Both are in the placement's memory. It does not allocate.
  ///
  /// A row that has a NaN, or nothing above minus infinity, gets -1. CPUs then throw a
  /// `NumericError` on every rank.
  template <ElementsByGrain Logits, WritableElements Ids>
  void draw(Logits const& logits, Ids&& ids, DrawOptions const& options = {},
            StreamRef<Place> stream = {}) {
    choose(detail::floats_by_grain<Place>(logits, vocabulary_.grains(), "a draw's logits"),
           detail::integers<Place>(ids, "a draw's ids"), options, stream);
  }

  /// As `sampler_bytes` says.
  [[nodiscard]] std::size_t bytes() const { return candidates_.bytes(); }

 private:
  void choose(detail::GrainArguments const& logits, detail::Argument const& ids,
              DrawOptions const& options, StreamRef<Place> stream);

  Group<Place> group_;
  detail::AgreedVocabulary vocabulary_;
  detail::Workspace<Place> candidates_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/sampler.ipp>
#endif
