#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/kernels/expert_choices.hpp>
#include <shardlib/parallel/dispatch_options.hpp>
#include <shardlib/parallel/expert_keys.hpp>

#include <cstddef>
#include <memory>

namespace shardlib {
namespace detail {

template <class Place>
struct RoutingState {
  RoutingState(Group<Place> const& line, DispatchOptions const& sizes)
      : group{line},
        options{sizes},
        runs{ExpertKeys{sizes.experts, line.size()}},
        choices{local_buffer<ExpertChoice>(line, sizes.max_tokens * sizes.top_k)},
        last_use{line.stream()} {
    last_use.record(line.stream());  // other streams must follow the allocation
  }

  [[nodiscard]] Index tokens() const { return runs.choices / options.top_k; }

  Group<Place> group;
  DispatchOptions options;
  RowRuns runs;
  /// Which of its dispatcher's routings this is, from 1. Ranks compare it in each call.
  Index number = 0;
  Buffer<ExpertChoice, Place> choices;
  LastUse<Place> last_use;
};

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
  [[nodiscard]] Index tokens() const { return state_->tokens(); }
  /// How many rows arrive at this rank, with the alignment's padding.
  [[nodiscard]] Index rows() const { return state_->runs.rows; }

  /// The rows of this rank's `expert`-th expert, counted from 0, and the padding among them.
  [[nodiscard]] Range rows(Index expert) const {
    return {rows(expert, 0).begin, rows(expert, state_->group.size() - 1).end};
  }

  /// Those of them that come from the group's rank `source`. No padding is among these.
  [[nodiscard]] Range rows(Index expert, int source) const {
    detail::RowRuns const& runs = state_->runs;
    runs.keys.require_held(state_->group.rank(), expert, source);
    return runs.arrived[runs.keys.of(expert, source)];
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
