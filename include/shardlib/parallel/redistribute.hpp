#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/parallel/redistribution.hpp>
#include <shardlib/parallel/workspace.hpp>

#include <algorithm>
#include <span>
#include <type_traits>
#include <vector>

namespace shardlib {
namespace detail {

/// A move whose dtypes are values, with the two calls that need their types.
template <class Place>
struct ErasedMove {
  Redistribution const& move;
  /// One array, or else an addend for each of this rank's grains.
  GrainArguments const& inputs;
  Argument out;
  /// An all-reduce, or a reduce-scatter if the output is the shorter.
  Callback<void(Argument const&, Argument const&, ReduceOptions const&)> reduce;
  void (*fold)(Contributions const&, void*, Index, ReduceOptions const&, StreamRef<Place>);
};

template <class Place>
struct RedistributorState {
  RedistributorState(Group<Place> const& ranks, int grain_count)
      : group{ranks},
        grains{grain_count},
        held{grains, ranks.rank(), ranks.size()},
        send_counts(static_cast<std::size_t>(ranks.size())),
        receive_counts(send_counts.size()) {}

  Group<Place> group;
  int grains;
  HeldGrains held;
  Workspace<Place> scratch;
  std::vector<Index> send_counts;
  std::vector<Index> receive_counts;
};

template <class Place>
void redistribute(RedistributorState<Place>& state, ErasedMove<Place> const& call,
                  StreamRef<Place> stream);

template <class Place>
void sum_locally(GrainArguments const& addends, Argument const& out, StreamRef<Place> stream);

}  // namespace detail

/// Moves activations between layouts, over the ranks of one axis. `Algorithm` and `Reduce` are
/// those of `Group::all_reduce`.
///
/// Under grains, a split is made of whole grains, and a partial activation is one fp32 addend for
/// each grain. Their sum is that of the first half of the grains, which takes the odd one, plus
/// that of the second half, and so on down. Its bits depend on neither the degree, the transport
/// nor the layout that it goes to, and `Algorithm` and `Reduce` play no part.
///
/// Move-only, and for one thread at a time. Its calls may be on any streams.
template <class Place = Cpu, class Algorithm = DefaultAlgorithm<Place>, class Reduce = void>
class Redistributor {
 public:
  /// Neither communicates nor takes any of the placement's memory. `grains` is
  /// `Model::grains()`, which is 0 for none.
  explicit Redistributor(Group<Place> const& group, int grains = 0) : state_{group, grains} {}

  /// Collective, in the order of `stream`. Each array is dense, and holds just what its layout
  /// gives this rank. A replicated result has the same bits on every rank.
  ///
  /// From `layout::partial`, the input is an addend for each of this rank's grains, and the two may
  /// differ in their training dtypes. To `layout::partial`, which grains refuse, one rank keeps
  /// each value, and the others get zeros. In place, the two are the same memory, or a share of the
  /// outermost dimension lies where it belongs in the whole.
  ///
  /// A call that needs more scratch than all before it allocates, and the host then waits.
  /// @throws ShapeError or UsageError, before anything is queued, if the arrays do not suit `move`.
  template <ElementsByGrain In, WritableElements Out>
  void operator()(In const& input, Out&& output, Redistribution const& move,
                  StreamRef<Place> stream = {}) {
    using From = std::remove_const_t<detail::GrainElement<In const>>;
    using To = detail::ElementOf<Out>;
    auto const reduce = [&](detail::Argument const& in, detail::Argument const& out,
                            ReduceOptions const& options) {
      std::span const addends{static_cast<From*>(in.data), static_cast<std::size_t>(in.count)};
      std::span const sums{static_cast<To*>(out.data), static_cast<std::size_t>(out.count)};
      if (in.count == out.count)
        return state_.group.template all_reduce<Algorithm, Reduce>(addends, sums, options, stream);
      state_.group.template reduce_scatter<Algorithm, Reduce>(addends, sums, options, stream);
    };
    int const inputs = move.from == layout::partial ? state_.held.size() : 1;
    detail::redistribute<Place>(
        state_,
        {move, detail::by_grain<Place>(input, inputs, "a redistribution's input"),
         detail::argument<Place>(output, "a redistribution's output"), reduce,
         detail::fold<Place, dtype_of<From>, dtype_of<To>>},
        stream);
  }

  /// Not collective. The same sum, with the same bits, where this rank has the addends of all
  /// grains. Without grains there is one. The output may be an addend.
  /// @throws ShapeError or UsageError, before anything is queued, if the arrays do not suit.
  template <ElementsByGrain Addends, WritableElements Out>
  void sum_locally(Addends const& addends, Out&& output, StreamRef<Place> stream = {}) const {
    static_assert(std::is_same_v<detail::GrainElement<Addends const> const, float const> &&
                      TrainingFloat<detail::ElementOf<Out>>,
                  "shardlib: the addends of grains are float, and their sum float, bf16 or fp16");
    detail::sum_locally<Place>(
        detail::by_grain<Place>(addends, std::max(state_.grains, 1), "a local sum's input"),
        detail::argument<Place>(output, "a local sum's output"), stream);
  }

  /// This rank's grains.
  [[nodiscard]] HeldGrains const& grains() const { return state_.held; }

  /// Collective, with the same size on every rank. Grows the scratch now; see `scratch_bytes`.
  void reserve(std::size_t bytes) { state_.scratch.reserve(state_.group, bytes); }

  /// The scratch that it holds, which is the most that a call has needed.
  [[nodiscard]] std::size_t bytes() const { return state_.scratch.bytes(); }

 private:
  detail::RedistributorState<Place> state_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/parallel/redistribute.ipp>
#endif
