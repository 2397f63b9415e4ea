#pragma once

#include <shardlib/comm/call.hpp>
#include <shardlib/device/loops.hpp>
#include <shardlib/device/placement.hpp>
#include <shardlib/kernels/fold.hpp>
#include <shardlib/kernels/scale.hpp>

#include <string_view>
#include <type_traits>

namespace shardlib {

/// For `reduce_scatter` and `all_reduce`. Every rank gives the same options.
struct ReduceOptions {
  ReduceOp op = ReduceOp::sum;  ///< There is no mean: give `weights` of 1 / ranks.
  /// Combine with what the output holds, instead of overwriting it.
  bool accumulate = false;
  /// For sums of float, bf16 or fp16: a non-negative factor for each rank, the same on all ranks,
  /// in the placement's memory. A rank of weight zero contributes nothing, not even a NaN.
  float const* weights = nullptr;
  /// Names the call in errors, and must match across ranks.
  std::string_view label{};
};

/// One checked call of `reduce_scatter` or `all_reduce`, as an algorithm receives it.
template <class In, class Out, class Reduce>
struct Reduction {
  In const* input;  ///< `count` elements, or for `reduce_scatter` that many for each rank.
  Out* output;      ///< Apart from the input, or in place. Both are in the placement's memory.
  /// Elements of the output.
  Index count;
  ReduceOptions options;  ///< The weights, if any, have been checked to suit the op and dtype.
};

namespace detail {

template <class Wire, class In, class Out, class Reduce>
Call call_of(Operation operation, Reduction<In, Out, Reduce> const& reduction) {
  return {.operation = operation,
          .dtype = dtype_of<In>,
          .op = reduction.options.op,
          .wire = dtype_of<Wire>,
          .count = reduction.count,
          .label = Call::make_label(reduction.options.label)};
}

template <class T>
FloatArray float_array(T* data) {
  return {const_cast<std::remove_const_t<T>*>(data), dtype_of<T>};
}

template <class Place, class From, class To>
void convert(From const* from, To* to, Index count, StreamRef<Place> stream,
             float const* factor = nullptr) {
  Loops<Place>::for_each_pack(stream, count, Convert{float_array(from), float_array(to), factor});
}

/// Combines contributions of type `In` into `out`, in rank order.
template <class Place, class In, class Out>
void fold(Contributions const& in, Out* out, Index count, ReduceOptions const& options,
          StreamRef<Place> stream) {
  if constexpr (TrainingFloat<In>) {
    if (options.op == ReduceOp::sum) {
      using Formula = FoldSum<dtype_of<In>, dtype_of<Out>>;
      return Loops<Place>::for_each_pack(stream, count,
                                         Formula{in, out, options.weights, options.accumulate});
    }
  }
  shardlib::for_each(stream, count, FoldElements<In, Out>{in, out, options.op, options.accumulate});
}

}  // namespace detail
}  // namespace shardlib
