#pragma once

#include <shardlib/checkpoint/state.hpp>

#include <initializer_list>
#include <utility>
#include <vector>

/// @file
/// The three standard models of `CheckpointView`. Each is a state too. The innermost counts.

namespace shardlib {

/// Every tensor under its own name and shape, with each rank keeping to its share. It loads under
/// any number of ranks, strategy, wrapping and placement.
struct ShardedView : State {
  /// Takes sources or states. One that is already in a view keeps that.
  ShardedView(std::initializer_list<State> states) : State(in_view({ViewKind::sharded}, states)) {}
};

/// A model as its units' flat buffers, which load only under the same wrapping, and on a mesh with
/// the same model axes. A source that has no flat form appears as in `ShardedView`.
struct LocalView : State {
  /// Takes sources or states. One that is already in a view keeps that.
  LocalView(std::initializer_list<State> states) : State(in_view({ViewKind::local}, states)) {}
};

/// Where `state_dict` puts whole tensors. A save ignores this: rank 0 always writes them, through
/// host memory.
struct FullOptions {
  /// Other ranks take part, but get nothing.
  bool rank0_only = false;
  bool offload_to_host = false;  ///< The copies go to host memory, even from a group of GPUs.
};

/// Every tensor whole: `FullView{model}`, or `FullView({.rank0_only = true}, {model, optimizer})`.
struct FullView : State {
  /// Takes sources or states. One that is already in a view keeps that.
  FullView(std::initializer_list<State> states) : FullView(FullOptions{}, State(states)) {}
  /// The same, with a choice of who gets the tensors of a state dict, and where.
  FullView(FullOptions const& options, State state)
      : State(in_view({ViewKind::full, options.rank0_only, options.offload_to_host},
                      std::move(state))) {}
};

/// Makes the full view the own choice of some models and optimizers, which applies wherever no view
/// is named. However the scope ends, each gets back the choice that it had.
class FullScope {
 public:
  /// Does not communicate, but every rank must do the same. The sources must outlive the scope.
  template <class... Sources>
  explicit FullScope(FullOptions const& options, Sources&... sources)
      : earlier_{{&sources.view(), sources.view()}...} {
    for (auto const& [view, before] : earlier_) {
      *view = {ViewKind::full, options.rank0_only, options.offload_to_host};
    }
  }

  FullScope(FullScope const&) = delete;
  FullScope& operator=(FullScope const&) = delete;

  ~FullScope() {
    for (auto const& [view, before] : earlier_) *view = before;
  }

 private:
  std::vector<std::pair<ViewChoice*, ViewChoice>> earlier_;
};

}  // namespace shardlib
