#pragma once

#include <shardlib/fsdp/flat_unit.hpp>
#include <shardlib/fsdp/shard_groups.hpp>
#include <shardlib/fsdp/staged_scatter.hpp>

#include <algorithm>
#include <memory>
#include <span>

namespace shardlib::detail {

/// Whether a reduction ends in an fp32 slice apart from the gradient's, which is narrower or on the
/// host.
inline bool reduces_indirectly(Numerics const& numerics, ShardingOptions const& options) {
  return numerics.is_offloaded || options.gradient_dtype != DType::float32;
}

/// The elements of the slice in which an offloaded bf16 gradient is widened and rounded.
inline Index narrow_slice_size(ShardingPlan const& plan, Numerics const& numerics,
                               ShardingOptions const& options) {
  return numerics.is_offloaded && options.gradient_dtype != DType::float32 ? plan.largest_slice()
                                                                           : 0;
}

/// The bytes that the largest unit's first reduction stages.
inline std::size_t first_scratch_bytes(ShardingPlan const& plan, Numerics const& numerics,
                                       ShardingOptions const& options) {
  if (options.gradient_codec != BlockCodec::none && !has_two_levels(options)) return 0;
  return numerics.scratch_bytes(std::ranges::max(plan.gradients.sizes));
}

/// What a `GradientPath` allocates, with the scratch of the groups that it reduces in.
inline std::size_t gradient_path_bytes(MeshShape const& mesh, ShardingPlan const& plan,
                                       Numerics const& numerics, ShardingOptions const& options) {
  bool const is_hybrid = mesh.size("shard") > 1 && mesh.size("replicate") > 1;
  Index const slices = (is_hybrid ? 1 : 0) + (reduces_indirectly(numerics, options) ? 1 : 0);
  std::size_t const first = first_scratch_bytes(plan, numerics, options);
  bool const crosses_natively =
      has_two_levels(options) && options.gradient_codec == BlockCodec::none;
  return bytes_of(slices * plan.largest_slice(), DType::float32) + first +
         bytes_of(narrow_slice_size(plan, numerics, options), DType::bfloat16) +
         (is_hybrid ? first / static_cast<std::size_t>(plan.shard_ranks) : 0) +
         (crosses_natively ? first / static_cast<std::size_t>(options.ranks_per_host) : 0) +
         ScatterSizes{plan, options}.bytes(numerics.param);
}

/// What a reduction multiplies each contribution by, in the placement's memory.
struct PathWeights {
  /// Along this rank's row of the mesh, and down its column.
  float const* of_shards;
  float const* of_replicas;
  /// It keys any rounding.
  std::uint32_t round;
};

/// Carries a whole unit's gradient to its slices, on the side stream: first among the ranks that
/// share a replica, and then across the replicas.
template <class Place>
class GradientPath {
 public:
  /// Collective.
  GradientPath(ShardGroups<Place> const& groups, ShardingPlan const& plan,
               Policies<Place> const& policies, ShardingOptions const& options)
      : groups_{groups}, policies_{policies}, side_{groups.holders.side_stream()} {
    if (groups.is_hybrid())
      replica_mean_ = groups.replicate.template allocate_symmetric<float>(plan.largest_slice());
    if (reduces_indirectly(policies, options))
      sum_ = groups.holders.template allocate_symmetric<float>(plan.largest_slice());
    if (Index const count = narrow_slice_size(plan, policies, options); count > 0)
      narrow_ = groups.holders.template allocate<bf16>(count);
    if (stages_reductions(options)) {
      staged_ = std::make_unique<StagedScatter<Place>>(groups.levels, plan, policies, options);
    }
    Group<Place> const& first =
        groups.levels.has_two && groups.shard.size() > 1 ? groups.levels.within : groups.reducing();
    first.reserve_scratch(first_scratch_bytes(plan, policies, options), side_);
  }

  /// Collective. `whole` is in the parameter dtype, or in fp32. `slice` gets the result.
  void reduce(std::size_t unit, FloatArray whole, FlatParam<Place> const& flat, void* slice,
              PathWeights const& weights, bool accumulate) {
    FlatLayout const& layout = flat.layout();
    FloatArray const shard{slice, flat.format().gradient_dtype};
    bool const is_direct = sum_.size() == 0;
    std::span<float> const out{is_direct ? static_cast<float*>(shard.data) : sum_.data(),
                               static_cast<std::size_t>(layout.slice_size())};
    if (accumulate && !is_direct) load(out, shard);

    ReduceOptions const along{.weights = weights.of_shards, .label = layout.name()};
    ReduceOptions const down{
        .accumulate = accumulate, .weights = weights.of_replicas, .label = layout.name()};
    if (groups_.replicate.size() == 1) {
      scatter(unit, whole, out, {along.op, accumulate, along.weights, along.label});
    } else if (groups_.shard.size() == 1) {
      policies_.for_dtype(whole.dtype).all_reduce(groups_.replicate, whole.data, out, down, side_);
    } else {
      scatter(unit, whole, {replica_mean_.data(), out.size()}, along);
      policies_.of_floats.all_reduce(groups_.replicate, replica_mean_.data(), out, down, side_);
    }

    if (is_direct) return;
    if (shard.dtype == DType::float32)
      return Place::copy(shard.data, out.data(), out.size_bytes(), side_);
    auto const position = static_cast<std::uint32_t>(layout.slice(groups_.shard.rank()).begin);
    Loops<Place>::for_each_pack(side_, layout.slice_size(),
                                Narrow{out.data(), near(shard), position, weights.round});
    Place::copy(shard.data, near(shard).data, bytes_of(layout.slice_size(), shard.dtype), side_);
  }

  /// The same for gradients that follow each other in `whole`, with a weight for each. It takes one
  /// pass, and gives the bits of reducing them one by one.
  /// @pre `can_fold(whole.dtype)`
  void fold(FloatArray whole, int count, Index size, void* slice, float const* weights,
            bool accumulate) const {
    policies_.for_dtype(whole.dtype)
        .fold({.count = count,
               .slots = static_cast<std::byte const*>(whole.data),
               .slot_bytes = bytes_of(size, whole.dtype)},
              slice, size, {.accumulate = accumulate, .weights = weights}, side_);
  }

  /// Whether a gradient reaches its slice without travelling or being rounded.
  [[nodiscard]] bool can_fold(DType dtype) const {
    return groups_.holders.size() == 1 && sum_.size() == 0 && !staged_ &&
           (policies_.reduce == DType::float32 || policies_.reduce == dtype);
  }

  [[nodiscard]] std::size_t widened_bytes() const { return staged_ ? staged_->widened_bytes() : 0; }

 private:
  void load(std::span<float> sum, FloatArray shard) const {
    if (shard.dtype == DType::float32)
      return Place::copy(sum.data(), shard.data, sum.size_bytes(), side_);
    Place::copy(near(shard).data, shard.data, bytes_of(std::ssize(sum), shard.dtype), side_);
    Loops<Place>::for_each_pack(side_, std::ssize(sum), Convert{near(shard), {sum.data()}});
  }

  /// Where kernels work on a bf16 gradient slice. That is the slice itself unless it is offloaded.
  [[nodiscard]] FloatArray near(FloatArray shard) const {
    return narrow_.size() > 0 ? FloatArray{narrow_.data(), shard.dtype} : shard;
  }

  void scatter(std::size_t unit, FloatArray whole, std::span<float> out,
               ReduceOptions const& options) {
    if (staged_) return staged_->reduce(unit, whole, out, options);
    policies_.for_dtype(whole.dtype).reduce_scatter(groups_.shard, whole.data, out, options, side_);
  }

  ShardGroups<Place> const& groups_;
  Policies<Place> policies_;
  StreamRef<Place> side_;
  /// Under hybrid sharding, the slice that travels between the two reductions.
  Buffer<float, Place> replica_mean_;
  /// The fp32 slice of `reduces_indirectly`.
  Buffer<float, Place> sum_;
  Buffer<bf16, Place> narrow_;
  std::unique_ptr<StagedScatter<Place>> staged_;
};

}  // namespace shardlib::detail
