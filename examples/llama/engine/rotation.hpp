#pragma once

#include <cmath>
#include <vector>

#include "llama/engine/rms_norm.hpp"
#include "llama/model/config.hpp"

namespace lm::llama {

/// A row for each position, with the cosines of its angles and then their sines.
inline std::vector<float> rotation_table(Config const& config, Index positions) {
  std::vector<float> const frequencies = config.rotation.frequencies(config.head_width);
  std::vector<float> table;
  for (Index position = 0; position < positions; ++position) {
    auto const time = static_cast<float>(position);
    for (float const frequency : frequencies) table.push_back(std::cos(frequency * time));
    for (float const frequency : frequencies) table.push_back(std::sin(frequency * time));
  }
  return table;
}

/// Turns each column of a head's first half together with that of its second, in place.
struct Rotate {
  TokenRows heads;
  float* values;
  float const* table;
  Index positions;
  /// 1, or -1 for a gradient.
  float direction;

  SHARDLIB_INLINE auto operator()(Index row) const {
    Index const position = divide(divide(row, heads.per_token).quotient, positions).remainder;
    return [this, head = values + heads.offset(row), half = heads.width / 2,
            angles = table + position * heads.width](int column) {
      float const cosine = angles[column];
      float const sine = direction * angles[half + column];
      float const first = head[column];
      float const second = head[half + column];
      head[column] = first * cosine - second * sine;
      head[half + column] = second * cosine + first * sine;
    };
  }
};

}  // namespace lm::llama
