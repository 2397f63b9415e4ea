#pragma once

#include <shardlib/comm/group_state.hpp>
#include <shardlib/comm/reduction.hpp>
#include <shardlib/core/shape.hpp>

#include <type_traits>

namespace shardlib {
namespace detail {

template <class Place>
void reduce_in_order(GroupState<Place>& group, ErasedReduction<Place> const& reduction,
                     StreamRef<Place> stream);

}  // namespace detail

/// The reduction whose bits never depend on the transport, the timing or the size of a call.
///
/// Each contribution moves to its owner in its own dtype, or in the reduce dtype if that is
/// narrower. The owner adds them one at a time in rank order, in fp32 for the training dtypes.
struct Ordered {
  /// Collective, in the order of `stream`. Name the algorithm to `Group::reduce_scatter`, which
  /// checks the arguments and calls this.
  template <class Group, class In, class Out, class Reduce, class Stream>
  static void reduce_scatter(Group const& group, Reduction<In, Out, Reduce> const& reduction,
                             Stream stream) {
    run(state_of(group), detail::Operation::reduce_scatter, reduction, stream);
  }

  /// The same, for `Group::all_reduce`.
  template <class Group, class In, class Out, class Reduce, class Stream>
  static void all_reduce(Group const& group, Reduction<In, Out, Reduce> const& reduction,
                         Stream stream) {
    run(state_of(group), detail::Operation::all_reduce, reduction, stream);
  }

 private:
  template <class Place, class In, class Out, class Reduce>
  static void run(detail::GroupState<Place>& group, detail::Operation operation,
                  Reduction<In, Out, Reduce> const& reduction, StreamRef<Place> stream) {
    using Carried = std::conditional_t<(sizeof(Reduce) < sizeof(In)), Reduce, In>;
    detail::reduce_in_order(
        group, detail::ErasedReduction<Place>::template of<Carried>(operation, reduction), stream);
  }
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/ordered.ipp>
#endif
