#pragma once

#include <shardlib/core/shape.hpp>

#include <cstdint>
#include <vector>

// Note [Turns]
// Rows travel in turns. In turn e each rank takes the rows for its e-th expert from all ranks, so
// they land where the engine needs them, by expert and then by source. A sender therefore sorts its
// choices by a key of (turn, owner), which makes each turn one run of memory at both ends.

namespace shardlib::detail {

struct ExpertKeys {
  ExpertKeys(Index all_experts, int all_ranks)
      : experts{all_experts}, ranks{all_ranks}, turns{ceil_div(experts, ranks)} {}

  [[nodiscard]] Index of(Index turn, Index rank) const { return turn * ranks + rank; }
  /// The number of keys, which is also the key of an id that names no expert.
  [[nodiscard]] Index count() const { return turns * ranks; }
  /// The key of each expert.
  [[nodiscard]] std::vector<std::int32_t> table() const;
  /// @throws UsageError unless the rank has an expert in that turn, and the group that source.
  void require_held(int rank, Index turn, int source) const;

  Index experts;
  Index ranks;
  Index turns;
};

/// Every rank's count of each key, and then of its bad ids, in rank order.
struct KeyCounts {
  [[nodiscard]] Index at(Index rank, Index key) const {
    return counts[rank * (keys.count() + 1) + key];
  }
  [[nodiscard]] bool has_bad_ids() const;
  [[nodiscard]] Index sent_by(Index rank) const;
  [[nodiscard]] Index sent_to(Index rank) const;
  /// @throws ShapeError if any rank would get more rows.
  void require_capacity(Index capacity) const;

  ExpertKeys keys;
  std::int32_t const* counts;
};

/// Where one rank's rows of a routing lie.
struct RowRuns {
  explicit RowRuns(ExpertKeys const& all_keys);
  void assign(KeyCounts const& counts, int rank, Index alignment);

  ExpertKeys keys;
  /// For each key, its run of this rank's sorted choices, and the number of all those.
  std::vector<Range> sent;
  Index choices = 0;
  /// For each (turn, source), its run of the rows of this rank's experts, and their padded number.
  std::vector<Range> arrived;
  Index rows = 0;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/expert_keys.ipp>
#endif
