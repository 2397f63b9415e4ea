#pragma once

#include "gpt/engine/device.hpp"

namespace gpt {

/// Linear layers see [sample, position, part, head, column], where the parts are the queries, keys
/// and values. Attention wants a dense matrix for each head: [part, sample, head, position,
/// column].
struct HeadLayout {
  Index samples;
  Index positions;
  Index heads;
  int head_width;

  /// Where a row of the first layout starts in the second.
  [[nodiscard]] SHARDLIB_INLINE Index split_offset(Index row, Index parts) const {
    Index const token = row / (parts * heads);
    Index const part = row % (parts * heads) / heads;
    Index const matrix = (part * samples + token / positions) * heads + row % heads;
    return (matrix * positions + token % positions) * head_width;
  }
};

template <class T>
struct SplitHeads {
  HeadLayout layout;
  Index parts;
  float const* merged;
  T* split;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = merged + row * layout.head_width, out = split + layout.split_offset(row, parts)](
               int column) { out[column] = T(in[column]); };
  }
};

template <class T>
struct MergeHeads {
  HeadLayout layout;
  Index parts;
  float const* split;
  T* merged;

  SHARDLIB_INLINE auto operator()(Index row) const {
    return [in = split + layout.split_offset(row, parts),
            out = merged + row * layout.head_width](int column) { out[column] = T(in[column]); };
  }
};

}  // namespace gpt
