#pragma once

#include <shardlib/comm/group_state.hpp>
#include <shardlib/comm/ordered.hpp>
#include <shardlib/comm/reduction.hpp>

namespace shardlib {
namespace detail {

/// A weighted sum travels as a weighted mean, which cannot overflow a narrow reduce dtype.
struct MeanFactors {
  float own_share;
  float total;
};

struct FindMeanFactors {
  float const* weights;
  int rank;
  int ranks;
  MeanFactors* factors;

  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const {
    float total = 0;
    for (int r = 0; r < ranks; ++r) total += weights[r];
    *factors = {total == 0 ? 0 : weights[rank] / total, total};
  }
};

/// The bytes that a native reduction stages in: `count` elements of its dtype, and its factors.
inline std::size_t native_scratch_bytes(Index count, DType reduce) {
  return round_up(bytes_of(count, reduce), access_bytes) + sizeof(MeanFactors);
}

/// Casts into scratch, lets the transport reduce there in place, and folds the result out.
template <class Place>
void reduce_natively(GroupState<Place>& group, ErasedReduction<Place> const& reduction,
                     StreamRef<Place> stream);

}  // namespace detail

/// The transport's own reduction, in the reduce dtype. It scales to any number of ranks, but its
/// bits depend on that number. Where the transport has none for the dtype, this is `Ordered`.
struct Native {
  /// Collective, in the order of `stream`. Name the algorithm to `Group::reduce_scatter`, which
  /// checks the arguments and calls this.
  template <class Group, class In, class Out, class Reduce, class Stream>
  static void reduce_scatter(Group const& group, Reduction<In, Out, Reduce> const& reduction,
                             Stream stream) {
    if (!offered<Reduce>(group)) return Ordered::reduce_scatter(group, reduction, stream);
    run(state_of(group), detail::Operation::reduce_scatter, reduction, stream);
  }

  /// The same, for `Group::all_reduce`.
  template <class Group, class In, class Out, class Reduce, class Stream>
  static void all_reduce(Group const& group, Reduction<In, Out, Reduce> const& reduction,
                         Stream stream) {
    if (!offered<Reduce>(group)) return Ordered::all_reduce(group, reduction, stream);
    run(state_of(group), detail::Operation::all_reduce, reduction, stream);
  }

 private:
  template <class Place, class In, class Out, class Reduce>
  static void run(detail::GroupState<Place>& group, detail::Operation operation,
                  Reduction<In, Out, Reduce> const& reduction, StreamRef<Place> stream) {
    detail::reduce_natively(
        group, detail::ErasedReduction<Place>::template of<Reduce>(operation, reduction), stream);
  }

  template <class Reduce, class Group>
  static bool offered(Group const& group) {
    auto const* const native = state_of(group).transport->native_reductions();
    return native != nullptr && native->can_reduce(dtype_of<Reduce>);
  }
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/native.ipp>
#endif
