#pragma once

#include <shardlib/interop/c/groups.hpp>
#include <shardlib/interop/dlpack.hpp>

#include <span>
#include <utility>

namespace shardlib::detail::c {

static_assert(SHARDLIB_MIN == static_cast<int>(ReduceOp::min));

inline AnyView array_of(DLTensor const* tensor, char const* name) {
  return checked_view<Place>(*required(tensor, name), name);
}

template <class T>
std::span<T> elements_of(AnyView const& view) {
  return {static_cast<T*>(view.data), bytes_of(view.shape.numel(), view.dtype) / sizeof(T)};
}

inline std::pair<AnyView, AnyView> input_and_output(DLTensor const* input, DLTensor const* output) {
  std::pair const both{array_of(input, "input"), array_of(output, "output")};
  require_dtype("the output", both.second.dtype, both.first.dtype);
  return both;
}

inline int reduce(Operation operation, shardlib_group group, DLTensor const* input,
                  DLTensor const* output, int op, void* stream) {
  return with(group, [&](Group<Place> const& on) {
    auto const arrays = input_and_output(input, output);
    ReduceOptions const options{enumerator(op, ReduceOp::min, "shardlib_reduce_op")};
    auto const run = [&](auto zero) {
      auto const in = elements_of<decltype(zero)>(arrays.first);
      auto const out = elements_of<decltype(zero)>(arrays.second);
      if (operation == Operation::all_reduce) {
        on.all_reduce(in, out, options, CallStream{on, stream}.get());
      } else {
        on.reduce_scatter(in, out, options, CallStream{on, stream}.get());
      }
    };
    DType const dtype = arrays.first.dtype;
    if (dtype == DType::float32) return run(float{});
    if (dtype == DType::bfloat16) return run(bf16{});
    if (dtype == DType::float64) return run(double{});
    if (dtype == DType::int32) return run(std::int32_t{});
    if (dtype == DType::int64) return run(std::int64_t{});
    throw UsageError("the C interface cannot reduce ", dtype,
                     ". Use float32, bfloat16, float64, int32 or int64.");
  });
}

// NOLINTBEGIN(misc-definitions-in-headers): only one file of a program includes these
#pragma GCC visibility push(default)
extern "C" {

int shardlib_barrier(shardlib_group group, void* stream) {
  return with(group, [&](Group<Place> const& on) { on.barrier(CallStream{on, stream}.get()); });
}

int shardlib_broadcast(shardlib_group group, DLTensor const* data, int root, void* stream) {
  return with(group, [&](Group<Place> const& on) {
    on.broadcast(elements_of<std::byte>(array_of(data, "data")), root,
                 CallStream{on, stream}.get());
  });
}

int shardlib_all_gather(shardlib_group group, DLTensor const* input, DLTensor const* output,
                        void* stream) {
  return with(group, [&](Group<Place> const& on) {
    auto const [in, out] = input_and_output(input, output);
    require_count("all_gather's output", out.shape.numel(), in.shape.numel() * on.size(),
                  "the input's for each rank");
    on.all_gather(elements_of<std::byte>(in), elements_of<std::byte>(out),
                  CallStream{on, stream}.get(), to_string(in.dtype));
  });
}

int shardlib_all_reduce(shardlib_group group, DLTensor const* input, DLTensor const* output, int op,
                        void* stream) {
  return reduce(Operation::all_reduce, group, input, output, op, stream);
}

int shardlib_reduce_scatter(shardlib_group group, DLTensor const* input, DLTensor const* output,
                            int op, void* stream) {
  return reduce(Operation::reduce_scatter, group, input, output, op, stream);
}

int shardlib_host_all_gather(shardlib_group group, char const* what, void const* own, size_t bytes,
                             void* all) {
  return with(group, [&](Group<Place> const& on) {
    on.host().all_gather(required(what, "what"), {required(own, "own"), bytes},
                         required(all, "all"));
  });
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(misc-definitions-in-headers)

}  // namespace shardlib::detail::c
