#pragma once

#include "lm/engine/device.hpp"

namespace lm {

/// Linear layers see [sample, position, part, head, column], where the parts are the queries, keys
/// and values. Attention wants a dense matrix for each head: [part, sample, head, position,
/// column].
struct HeadLayout {
  Index samples;
  Index positions;
  Index heads;
  /// Each has an equal number of the queries' heads, which follow each other.
  Index kv_heads;
  int head_width;

  /// The heads of all three parts.
  [[nodiscard]] SHARDLIB_INLINE Index all_heads() const { return heads + 2 * kv_heads; }

  /// Where a row of the first layout starts in the second. A token has `heads` rows if there are
  /// only queries, and otherwise `all_heads()`.
  [[nodiscard]] SHARDLIB_INLINE Index split_offset(Index row, Index token_rows) const {
    auto const [token, head] = divide(row, token_rows);
    auto const [sample, position] = divide(token, positions);
    Index const part_heads = head < heads ? heads : kv_heads;
    Index const first = head < heads ? 0 : head < heads + kv_heads ? heads : heads + kv_heads;
    Index const matrix = first * samples + sample * part_heads + head - first;
    return (matrix * positions + position) * head_width;
  }
};

template <class T>
struct SplitHeads {
  HeadLayout layout;
  Index token_rows;
  float const* merged;
  T* split;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = merged + row * layout.head_width,
            out = split + layout.split_offset(row, token_rows)](int column) {
      out[column] = T(in[column]);
    };
  }
};

template <class T>
struct MergeHeads {
  HeadLayout layout;
  Index token_rows;
  float const* split;
  T* merged;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = split + layout.split_offset(row, token_rows),
            out = merged + row * layout.head_width](int column) { out[column] = T(in[column]); };
  }
};

}  // namespace lm
