#pragma once

#include <shardlib/comm/group.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace shardlib {

/// The sizes of a layer of experts. Every rank gives the same.
struct DispatchOptions {
  Index experts = 0;     ///< Of all ranks together. Each rank has an `even_share` of them.
  Index top_k = 0;       ///< How many experts each token goes to.
  Index width = 0;       ///< The elements in a token's row.
  Index max_tokens = 0;  ///< The most tokens that one rank routes at once.
  /// The most rows that one rank's experts take at once. Even routing sends about
  /// `max_tokens * top_k`, and none sends more than that from each rank.
  Index capacity = 0;
  /// The widest dtype of the arrays on the experts' side, which is what rows travel in.
  DType dtype = DType::float32;
};

/// The placement's memory that an `ExpertRouting` takes.
/// @throws UsageError if a size is out of range.
[[nodiscard]] std::size_t routing_bytes(DispatchOptions const& options);

namespace detail {

/// @throws UsageError if a size is out of range.
void require_sound(DispatchOptions const& options);

/// Note [Turns]
/// Rows travel in turns. In turn e each rank takes the rows for its e-th expert from all ranks, so
/// they land where the engine needs them, by expert and then by source. A sender therefore sorts
/// its choices by a key of (turn, owner), which makes each turn one run of memory at both ends.
struct ExpertKeys {
  ExpertKeys(Index all_experts, int all_ranks)
      : experts{all_experts}, ranks{all_ranks}, turns{ceil_div(experts, ranks)} {}

  [[nodiscard]] Index of(Index turn, Index rank) const { return turn * ranks + rank; }
  /// The number of keys, which is also the key of an id that names no expert.
  [[nodiscard]] Index count() const { return turns * ranks; }
  /// The key of each expert.
  [[nodiscard]] std::vector<std::int32_t> table() const;

  Index experts;
  Index ranks;
  Index turns;
};

/// Every rank's count of each key, and of its bad ids, in rank order.
struct KeyCounts {
  [[nodiscard]] Index at(Index rank, Index key) const {
    return counts[rank * (keys.count() + 1) + key];
  }
  [[nodiscard]] Index bad_ids(Index rank) const { return at(rank, keys.count()); }
  [[nodiscard]] Index sent_by(Index rank) const;
  [[nodiscard]] Index sent_to(Index rank) const;
  /// @throws ShapeError if any rank would get more rows.
  void require_capacity(Index capacity) const;

  ExpertKeys keys;
  std::int32_t const* counts;
};

/// Where one rank's rows of a routing lie. Each table has an entry for each key.
struct RowRuns {
  explicit RowRuns(ExpertKeys const& all_keys);
  void assign(KeyCounts const& counts, int rank);

  ExpertKeys keys;
  /// Where a key's rows start among this rank's sorted choices. A last entry ends them.
  std::vector<Index> sent;
  /// Where they start among their owner's rows.
  std::vector<Index> landed;
  /// Where the rows of a (turn, source) start among this rank's own. A last entry ends them.
  std::vector<Index> arrived;
};

/// One of a token's experts. A token's choices are kept in order of expert.
struct ExpertChoice {
  std::int32_t key;
  /// Its place when all this rank's choices are sorted by key.
  std::int32_t sorted;
  /// Its place among the ids, and so among the weights.
  std::int32_t given;
};

template <class Place>
struct RoutingState {
  RoutingState(Group<Place> const& line, DispatchOptions const& sizes)
      : group{line},
        options{sizes},
        runs{ExpertKeys{sizes.experts, line.size()}},
        choices{local_buffer<ExpertChoice>(line, sizes.max_tokens * sizes.top_k)},
        last_use{line.stream()} {}

  Group<Place> group;
  DispatchOptions options;
  RowRuns runs;
  /// Which of its dispatcher's routings this is, from 1. Ranks compare it in each call.
  Index number = 0;
  Buffer<ExpertChoice, Place> choices;
  LastUse<Place> last_use;
};

/// @throws UsageError unless the rank has that expert, and the group that source.
void require_expert_and_source(ExpertKeys const& keys, int rank, Index expert, int source);

}  // namespace detail

template <class Place>
class ExpertDispatcher;

/// Where the tokens of one layer and one micro-batch go. `ExpertDispatcher::make_routing` makes one
/// and `route` fills it, any number of times. Keep one for each layer and each micro-batch that
/// awaits its backward. Move-only.
///
/// The rows that arrive at a rank are grouped by expert, then by source rank, and are then in the
/// order of their tokens. The host knows all these counts, and reading them waits for nothing.
template <class Place = Cpu>
class ExpertRouting {
 public:
  /// How many tokens this rank has routed.
  [[nodiscard]] Index tokens() const { return state_->runs.sent.back() / state_->options.top_k; }
  /// How many rows arrive at this rank, which is at most the capacity.
  [[nodiscard]] Index rows() const { return state_->runs.arrived.back(); }

  /// The rows of this rank's `expert`-th expert, counted from 0.
  [[nodiscard]] Range rows(Index expert) const {
    return {rows(expert, 0).begin, rows(expert, state_->group.size() - 1).end};
  }

  /// Those of them that come from the group's rank `source`.
  [[nodiscard]] Range rows(Index expert, int source) const {
    detail::RowRuns const& runs = state_->runs;
    detail::require_expert_and_source(runs.keys, state_->group.rank(), expert, source);
    Index const key = runs.keys.of(expert, source);
    return {runs.arrived[key], runs.arrived[key + 1]};
  }

  /// As `routing_bytes` says.
  [[nodiscard]] std::size_t bytes() const { return state_->choices.bytes(); }

 private:
  friend class ExpertDispatcher<Place>;

  ExpertRouting(Group<Place> const& group, DispatchOptions const& options)
      : state_{std::make_unique<detail::RoutingState<Place>>(group, options)} {}

  std::unique_ptr<detail::RoutingState<Place>> state_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/expert_routing.ipp>
#endif
