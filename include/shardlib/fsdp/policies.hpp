#pragma once

#include <shardlib/comm/group.hpp>

#include <span>
#include <type_traits>

namespace shardlib::detail {

/// The compile-time policies of a sharded model, as values. Only these few functions are compiled
/// for each precision.
template <class Place>
struct Policies {
  /// Adds `in`, in the dtype that the function is for, into `out`.
  using Reduction = void (*)(Group<Place> const&, void const* in, std::span<float> out,
                             ReduceOptions const&, StreamRef<Place>);
  struct Reductions {
    Reduction reduce_scatter;
    Reduction all_reduce;
  };

  DType param;
  DType reduce;
  bool is_native;
  bool is_offloaded;
  Reductions of_params;
  Reductions of_floats;

  [[nodiscard]] Reductions const& for_dtype(DType dtype) const {
    return dtype == DType::float32 ? of_floats : of_params;
  }

  template <class Precision, class StatePlace>
  static Policies of() {
    using Chosen = typename Precision::Algorithm;
    if constexpr (std::is_void_v<Chosen>) {
      return with<DefaultAlgorithm<Place>, Precision, StatePlace>();
    } else {
      return with<Chosen, Precision, StatePlace>();
    }
  }

 private:
  template <class Algorithm, class Precision, class StatePlace>
  static Policies with() {
    using Param = typename Precision::Param;
    using Reduce = typename Precision::Reduce;
    return {dtype_of<Param>,
            dtype_of<Reduce>,
            std::is_same_v<Algorithm, Native>,
            StatePlace::memory != Place::memory,
            {scatter<Algorithm, Reduce, Param>, all<Algorithm, Reduce, Param>},
            {scatter<Algorithm, Reduce, float>, all<Algorithm, Reduce, float>}};
  }

  template <class Algorithm, class Reduce, class In>
  static void scatter(Group<Place> const& group, void const* in, std::span<float> out,
                      ReduceOptions const& options, StreamRef<Place> stream) {
    std::span const whole{static_cast<In const*>(in),
                          out.size() * static_cast<std::size_t>(group.size())};
    group.template reduce_scatter<Algorithm, Reduce>(whole, out, options, stream);
  }

  template <class Algorithm, class Reduce, class In>
  static void all(Group<Place> const& group, void const* in, std::span<float> out,
                  ReduceOptions const& options, StreamRef<Place> stream) {
    group.template all_reduce<Algorithm, Reduce>(std::span{static_cast<In const*>(in), out.size()},
                                                 out, options, stream);
  }
};

}  // namespace shardlib::detail
