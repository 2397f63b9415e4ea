#pragma once

#include <shardlib/comm/group_state.hpp>
#include <shardlib/comm/ordered.hpp>
#include <shardlib/comm/reduction.hpp>

#include <type_traits>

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

/// For `count` elements in the reduce dtype, and then the factors.
inline std::size_t native_scratch_bytes(Index count, DType reduce) {
  return round_up(bytes_of(count, reduce), access_bytes) + sizeof(MeanFactors);
}

/// Casts into scratch, lets the transport reduce there in place, and folds the result out.
template <class Place, class In, class Out, class Reduce>
void reduce_natively(GroupState<Place>& group, Operation operation,
                     Reduction<In, Out, Reduce> const& reduction, StreamRef<Place> stream) {
  Transport& transport = *group.transport;
  ReduceOptions options = reduction.options;
  bool const scatters = operation == Operation::reduce_scatter;
  auto const reduce = [&](void const* in, void* out) {
    NativeReductions& native = *transport.native_reductions();
    Call const call = call_of<Reduce>(operation, reduction);
    scatters ? native.reduce_scatter(call, in, out, stream.native())
             : native.all_reduce(call, in, out, stream.native());
  };
  bool const is_plain = std::is_same_v<In, Reduce> && options.weights == nullptr;
  if (is_plain && std::is_same_v<Reduce, Out> && !options.accumulate) {
    return reduce(reduction.input, reduction.output);
  }

  Index const total = reduction.count * (scatters ? transport.size() : 1);
  std::size_t const bytes = native_scratch_bytes(total, dtype_of<Reduce>);
  std::byte* const scratch = group.borrow_scratch(bytes, stream);
  auto* const staged = reinterpret_cast<Reduce*>(scratch);
  Reduce* const result = staged + (scatters ? reduction.count * transport.rank() : 0);
  if (is_plain) {
    reduce(reduction.input, result);
  } else if constexpr (TrainingFloat<In>) {
    float const* share = nullptr;
    if (options.weights != nullptr) {
      auto* const factors = reinterpret_cast<MeanFactors*>(scratch + bytes) - 1;
      shardlib::for_each(
          stream, 1, FindMeanFactors{options.weights, transport.rank(), transport.size(), factors});
      share = &factors->own_share;
      options.weights = &factors->total;
    }
    convert<Place>(reduction.input, staged, total, stream, share);
    reduce(staged, result);
  }
  fold<Place, Reduce>({.count = 1, .own_rank = 0, .own = result}, reduction.output, reduction.count,
                      options, stream);
  group.scratch_use.record(stream);
}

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
    detail::reduce_natively(state_of(group), detail::Operation::reduce_scatter, reduction, stream);
  }

  /// The same, for `Group::all_reduce`.
  template <class Group, class In, class Out, class Reduce, class Stream>
  static void all_reduce(Group const& group, Reduction<In, Out, Reduce> const& reduction,
                         Stream stream) {
    if (!offered<Reduce>(group)) return Ordered::all_reduce(group, reduction, stream);
    detail::reduce_natively(state_of(group), detail::Operation::all_reduce, reduction, stream);
  }

 private:
  template <class Reduce, class Group>
  static bool offered(Group const& group) {
    auto const* const native = state_of(group).transport->native_reductions();
    return native != nullptr && native->can_reduce(dtype_of<Reduce>);
  }
};

}  // namespace shardlib
