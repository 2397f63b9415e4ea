#pragma once

#include <shardlib/comm/group.hpp>
#include <shardlib/tensor/model.hpp>

#include <span>
#include <string>
#include <type_traits>

namespace shardlib::detail {

/// Checks the policies before a base class meets them, so that the first error says what they lack.
template <class Precision, class Placed>
struct Checked {
  static_assert(check_placement<Placed>());
  static_assert(
      requires {
        typename Precision::Param;
        typename Precision::Reduce;
        typename Precision::Algorithm;
      }, "shardlib: Precision must be MixedPrecision<Param, Reduce> or FullPrecision");
  using Param = typename Precision::Param;
  using Place = Placed;
};

/// Runs a tensor's init op, with a seed, on an fp32 shard in the placement's memory.
using InitRunner = Callback<void(TensorId, Shard const&, std::uint64_t)>;

/// The `InitRunner` of a model. It is not a lambda, so that all precisions share its code.
template <class Place, class... Inits>
struct InitsOf {
  Model<Inits...> const& model;
  StreamRef<Place> stream;
  void operator()(TensorId id, Shard const& shard, std::uint64_t seed) const {
    model.initialise(id, shard, seed, stream);
  }
};

/// The facts of the compile-time policies that are the same for every placement.
struct Numerics {
  DType param;
  DType reduce;
  /// Whether reductions are the transport's own.
  bool is_native;
  bool is_offloaded;

  /// What ranks must agree on, a fact a line.
  [[nodiscard]] std::string describe() const {
    return concat("parameters in ", param, "\nreductions in ", reduce, is_native ? ", Native" : "",
                  "\ncpu_offload ", is_offloaded, '\n');
  }

  /// The bytes that a reduction of this many elements stages, if they grow with the count.
  [[nodiscard]] std::size_t scratch_bytes(Index count) const {
    return is_native ? native_scratch_bytes(count, reduce) : 0;
  }
};

/// The compile-time policies of a sharded model, as values. Only these few functions are compiled
/// for each precision.
template <class Place>
struct Policies : Numerics {
  /// Adds `in`, in the dtype that the function is for, into `out`.
  using Reduction = void (*)(Group<Place> const&, void const* in, std::span<float> out,
                             ReduceOptions const&, StreamRef<Place>);
  struct Reductions {
    Reduction reduce_scatter;
    Reduction all_reduce;
    /// Adds contributions that all lie on this rank.
    void (*fold)(Contributions const&, void* out, Index, ReduceOptions const&, StreamRef<Place>);
  };

  /// For inputs in the parameter dtype, and for inputs in fp32.
  Reductions of_params;
  Reductions of_floats;

  [[nodiscard]] Reductions const& for_dtype(DType dtype) const {
    return dtype == DType::float32 ? of_floats : of_params;
  }

  /// The policies as they work out on a group, whose transport may have no reductions of its own.
  [[nodiscard]] Policies offered_by(Group<Place> const& group) const {
    Policies offered = *this;
    offered.is_native = is_native && group.reduces_natively();
    return offered;
  }

  template <class Precision, class StatePlace, class Default = DefaultAlgorithm<Place>>
  static Policies of() {
    using Asked = typename Precision::Algorithm;
    using Algorithm = std::conditional_t<std::is_void_v<Asked>, Default, Asked>;
    using Param = typename Precision::Param;
    using Reduce = typename Precision::Reduce;
    return {{dtype_of<Param>, dtype_of<Reduce>, std::is_same_v<Algorithm, Native>,
             StatePlace::memory != Place::memory},
            {scatter<Algorithm, Reduce, Param>, all<Algorithm, Reduce, Param>,
             fold<Place, dtype_of<Param>, DType::float32>},
            {scatter<Algorithm, Reduce, float>, all<Algorithm, Reduce, float>,
             fold<Place, DType::float32, DType::float32>}};
  }

 private:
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
