#pragma once

#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/ledger.hpp>
#include <shardlib/fsdp/plan.hpp>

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

/// Carries a whole unit's gradient to its shards, on the side stream: along the rows of the grid,
/// down its columns, and out to the host if the shards are there.
template <class Place>
class GradientPath {
 public:
  /// Collective.
  GradientPath(Grid<Place> const& grid, ShardingPlan const& plan, Policies<Place> const& policies)
      : grid_{grid}, policies_{policies}, side_{state_of(grid.world).resources->side_stream()} {
    if (grid.is_hybrid()) row_mean_ = grid.replicate.template allocate<float>(plan.largest_slice());
    if (policies.is_offloaded) staged_ = grid.world.template allocate<float>(plan.largest_slice());
    state_of(grid.reducing()).borrow_scratch(scratch_bytes(grid.world, plan, policies), side_);
  }

  static std::size_t bytes_needed(Group<Place> const& world, ShardingPlan const& plan,
                                  Policies<Place> const& policies) {
    bool const is_hybrid = plan.shards > 1 && plan.shards < world.size();
    Index const slices = (is_hybrid ? 1 : 0) + (policies.is_offloaded ? 1 : 0);
    std::size_t const first = scratch_bytes(world, plan, policies);
    return bytes_of(slices * plan.largest_slice(), DType::float32) + first +
           (is_hybrid ? first / static_cast<std::size_t>(plan.shards) : 0);
  }

  /// Collective. `whole` is in the parameter dtype, or in fp32.
  void reduce(FloatArray whole, FlatParamHandle<Place> const& handle, Ledger<Place> const& ledger,
              bool accumulate) {
    std::span<float> const shard = handle.gradient_slice();
    std::span<float> const out{policies_.is_offloaded ? staged_.data() : shard.data(),
                               shard.size()};
    if (accumulate) Place::copy(out.data(), shard.data(), shard.size_bytes(), side_);

    auto const& first = whole.dtype == DType::float32 ? policies_.of_floats : policies_.of_params;
    std::string_view const label = handle.layout().name();
    ReduceOptions along{
        .accumulate = accumulate, .weights = ledger.shard_weights(), .label = label};
    ReduceOptions const down{
        .accumulate = accumulate, .weights = ledger.replica_weights(), .label = label};
    if (grid_.replicate.size() == 1) {
      first.reduce_scatter(grid_.shard, whole.data, out, along, side_);
    } else if (grid_.shard.size() == 1) {
      first.all_reduce(grid_.replicate, whole.data, out, down, side_);
    } else {
      along.accumulate = false;
      first.reduce_scatter(grid_.shard, whole.data, {row_mean_.data(), out.size()}, along, side_);
      policies_.of_floats.all_reduce(grid_.replicate, row_mean_.data(), out, down, side_);
    }
    Place::copy(shard.data(), out.data(), shard.size_bytes(), side_);
  }

 private:
  /// What the largest unit's reduction takes beside its buffer, if that grows with the unit.
  static std::size_t scratch_bytes(Group<Place> const& world, ShardingPlan const& plan,
                                   Policies<Place> const& policies) {
    if (!policies.is_native || state_of(world).transport->native_reductions() == nullptr) return 0;
    return native_scratch_bytes(std::ranges::max(plan.gradients.sizes), policies.reduce);
  }

  Grid<Place> grid_;
  Policies<Place> policies_;
  StreamRef<Place> side_;
  Buffer<float, Place> row_mean_;
  Buffer<float, Place> staged_;
};

}  // namespace shardlib::detail
