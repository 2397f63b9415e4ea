#pragma once

#include <shardlib/comm/arguments.hpp>
#include <shardlib/comm/host_channel.hpp>
#include <shardlib/kernels/tokens.hpp>

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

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
};

namespace detail {

/// A `SplitVocabulary` that the ranks have agreed on.
struct AgreedVocabulary {
  /// Collective. `options` is all else that they must agree on.
  AgreedVocabulary(HostChannel const& host, SplitVocabulary const& given, std::string_view what,
                   std::string const& options);

  /// Throws if there are too many.
  void require_room(std::string_view call, Index tokens) const;
  /// The step from one token's logits to the next's, where 0 stands for the share.
  [[nodiscard]] Index pitch_or_share(Index pitch) const;
  /// Throws if an id in host memory is outside the vocabulary.
  void require_known(TokenIds tokens, Index count) const;

  HeldIds ids{};
  /// This rank's rows or columns, with their padding.
  Index share = 0;
  /// With the longest share of any rank, so that it gives all ranks the same bytes.
  SplitVocabulary widest;
};

/// @throws UsageError if its sizes are out of range.
Index longest_share(SplitVocabulary const& vocabulary, int ranks);

/// Throws if `written` overlaps any of the others.
void require_apart(std::string_view what, Argument const& written,
                   std::initializer_list<Argument> others);

template <class Place, class Array>
Argument floats(Array& array, std::string_view what) {
  static_assert(TrainingFloat<std::remove_const_t<ElementOf<Array>>>,
                "shardlib: tables, logits and their gradients are float, bf16 or fp16");
  return argument<Place>(array, what);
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
