#pragma once

#include <shardlib/comm/call.hpp>
#include <shardlib/device/loops.hpp>
#include <shardlib/device/placement.hpp>
#include <shardlib/kernels/fold.hpp>
#include <shardlib/kernels/scale.hpp>

#include <string_view>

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

/// Combines contributions of the dtype `In` into `out`, in rank order. The compiled mode has it for
/// every pair that a reduction allows.
template <class Place, DType In, DType Out>
void fold(Contributions const& in, void* out, Index count, ReduceOptions const& options,
          StreamRef<Place> stream);

/// A `Reduction` whose dtypes are values, so that an algorithm compiles once for each placement.
template <class Place>
struct ErasedReduction {
  /// The contributions travel in `Carried`.
  template <class Carried, class In, class Out, class Reduce>
  static ErasedReduction of(Operation operation, Reduction<In, Out, Reduce> const& reduction) {
    return {{.operation = operation,
             .dtype = dtype_of<In>,
             .op = reduction.options.op,
             .wire = dtype_of<Carried>,
             .count = reduction.count,
             .label = Call::make_label(reduction.options.label)},
            reduction.input,
            reduction.output,
            dtype_of<Out>,
            reduction.options,
            detail::fold<Place, dtype_of<Carried>, dtype_of<Out>>};
  }

  /// Rounds `count` elements of the input to the wire dtype, after multiplying by any `factor`.
  void convert(void* to, Index count, StreamRef<Place> stream,
               float const* factor = nullptr) const {
    Loops<Place>::for_each_pack(
        stream, count, Convert{{const_cast<void*>(input), call.dtype}, {to, call.wire}, factor});
  }

  /// It has the count, the input's dtype and the wire dtype.
  Call call;
  void const* input;
  void* output;
  DType output_dtype;
  ReduceOptions options;
  void (*fold)(Contributions const&, void*, Index, ReduceOptions const&, StreamRef<Place>);
};

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/reduction.ipp>
#endif
