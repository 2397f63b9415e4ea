#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/comm/host_channel.hpp>
#include <shardlib/kernels/tokens.hpp>
#include <shardlib/parallel/grains.hpp>

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace shardlib {

/// A vocabulary whose ids are shared out over the ranks of one axis, as the rows of a table and as
/// the columns of logits.
struct SplitVocabulary {
  Index size = 0;        ///< The ids are from 0 up to this, which is below 2^31.
  Index max_tokens = 0;  ///< The most that one call takes. It sizes the scratch.
  /// This rank's run, as `LocalTensor::range` gives it, or else an `even_share` of `size`. The runs
  /// follow each other in rank order. What they hold past `size` is padding, which no id names and
  /// whose logits count as minus infinity. To find bytes, give the longest run.
  std::optional<Range> share{};
  /// `Model::grains()`. Unless it is 0, each run is whole grains of all the rows, padding included.
  /// Each grain has a table and logits of its own, and no result depends on the degree.
  int grains = 0;
};

namespace detail {

/// A `SplitVocabulary` that the ranks have agreed on.
struct AgreedVocabulary {
  /// Collective. `options` is all else that they must agree on.
  AgreedVocabulary(HostChannel const& host, SplitVocabulary const& given, std::string_view what,
                   std::string const& options);

  /// Throws if there are too many.
  void require_room(std::string_view call, Index tokens) const;
  /// The step from one token's logits to the next's in a grain, where 0 stands for dense rows.
  [[nodiscard]] Index pitch_of(int k, Index pitch) const;
  /// Throws unless each grain has logits for that many tokens.
  void require_logits(std::string_view what, GrainArguments const& logits, Index tokens,
                      Index pitch) const;
  /// The ids of this rank's k-th grain. Past its last grain there are none.
  [[nodiscard]] HeldIds ids_of(int k) const;
  [[nodiscard]] int grains() const { return static_cast<int>(runs.size()); }
  /// Throws if an id in host memory is outside the vocabulary.
  void require_known(TokenIds tokens, Index count) const;

  /// The rows or columns of each of this rank's grains, with their padding.
  std::vector<Range> runs;
  /// With the longest share of any rank, so that it gives all ranks the same bytes.
  SplitVocabulary widest;
};

/// What sizes the scratch on every rank.
struct LargestShare {
  /// @throws UsageError if its sizes are out of range.
  LargestShare(SplitVocabulary const& vocabulary, int ranks);

  [[nodiscard]] Index tiles_per_grain() const { return ceil_div(longest_grain, reduced_tile); }

  int grains;
  Index longest_grain;
};

/// Throws if `written` overlaps any of the others.
void require_apart(std::string_view what, Argument const& written,
                   std::initializer_list<Argument> others);
void require_apart(std::string_view what, Argument const& written, GrainArguments const& others);
/// The same for each grain's array, which must also lie apart from the other grains'.
void require_each_apart(std::string_view what, GrainArguments const& written,
                        std::initializer_list<Argument> others);

template <class Place, class Arrays>
GrainArguments floats_by_grain(Arrays& arrays, int count, std::string_view what) {
  static_assert(TrainingFloat<std::remove_const_t<GrainElement<Arrays>>>,
                "shardlib: tables, logits and their gradients are float, bf16 or fp16");
  return by_grain<Place>(arrays, count, what);
}

template <class Place, class Array>
Argument floats(Array& array, std::string_view what) {
  return floats_by_grain<Place>(array, 1, what)[0];
}

template <class Place, class Array>
Argument integers(Array& array, std::string_view what) {
  static_assert(std::is_integral_v<ElementOf<Array>> && sizeof(ElementOf<Array>) >= 4,
                "shardlib: ids are integers of 32 or 64 bits");
  return argument<Place>(array, what);
}

inline FloatArray as_floats(Argument const& array) { return {array.data, array.dtype}; }
inline TokenIds as_ids(Argument const& array) { return {array.data, size_of(array.dtype) == 8}; }

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/vocabulary.ipp>
#endif
