#pragma once

#include <shardlib/comm/reduction.hpp>

namespace shardlib::detail {

template <class Place, DType In, DType Out>
void fold(Contributions const& in, void* out, Index count, ReduceOptions const& options,
          StreamRef<Place> stream) {
  if constexpr (is_training_dtype(In)) {
    if (options.op == ReduceOp::sum) {
      return Loops<Place>::for_each_pack(
          stream, count, FoldSum<In, Out>{in, out, options.weights, options.accumulate});
    }
  }
  shardlib::for_each(stream, count,
                     FoldElements<TypeOf<In>, TypeOf<Out>>{in, static_cast<TypeOf<Out>*>(out),
                                                           options.op, options.accumulate});
}

}  // namespace shardlib::detail
