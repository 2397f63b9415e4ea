#pragma once

#include <shardlib/comm/native.hpp>

namespace shardlib::detail {

template <class Place>
void reduce_natively(GroupState<Place>& group, ErasedReduction<Place> const& reduction,
                     StreamRef<Place> stream) {
  Transport& transport = *group.transport;
  Call const& call = reduction.call;
  ReduceOptions options = reduction.options;
  bool const scatters = call.operation == Operation::reduce_scatter;
  auto const reduce = [&](void const* in, void* out) {
    NativeReductions& native = *transport.native_reductions();
    if (scatters) return native.reduce_scatter(call, in, out, stream.native());
    native.all_reduce(call, in, out, stream.native());
  };

  bool const is_plain = call.dtype == call.wire && options.weights == nullptr;
  if (is_plain && call.wire == reduction.output_dtype && !options.accumulate) {
    return reduce(reduction.input, reduction.output);
  }

  Index const total = call.count * (scatters ? transport.size() : 1);
  std::size_t const bytes = native_scratch_bytes(total, call.wire);
  std::byte* const scratch = group.borrow_scratch(bytes, stream);
  void* const result = advance(scratch, scatters ? call.count * transport.rank() : 0, call.wire);
  if (is_plain) {
    reduce(reduction.input, result);
  } else {
    float const* share = nullptr;
    if (options.weights != nullptr) {
      auto* const factors = reinterpret_cast<MeanFactors*>(scratch + bytes) - 1;
      shardlib::for_each(
          stream, 1, FindMeanFactors{options.weights, transport.rank(), transport.size(), factors});
      share = &factors->own_share;
      options.weights = &factors->total;
    }
    reduction.convert(scratch, total, stream, share);
    reduce(scratch, result);
  }
  reduction.fold({.count = 1, .own_rank = 0, .own = result}, reduction.output, call.count, options,
                 stream);
  group.scratch->give_back(stream);
}

}  // namespace shardlib::detail
