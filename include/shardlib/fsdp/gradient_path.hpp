#pragma once

#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/staged_scatter.hpp>
#include <shardlib/tensor/ledger.hpp>

#include <algorithm>
#include <memory>
#include <span>

namespace shardlib::detail {

/// Carries a whole unit's gradient to its shards, on the side stream: along the rows of the grid,
/// down its columns, and through an fp32 slice if the shards are narrower or on the host.
template <class Place>
class GradientPath {
 public:
  /// Collective.
  GradientPath(Grid<Place> const& grid, ShardingPlan const& plan, Policies<Place> const& policies,
               ShardingOptions const& options)
      : grid_{grid}, policies_{policies}, side_{grid.world.side_stream()} {
    if (grid.is_hybrid())
      row_mean_ = grid.replicate.template allocate_symmetric<float>(plan.largest_slice());
    if (is_indirect(policies, options))
      sum_ = grid.world.template allocate_symmetric<float>(plan.largest_slice());
    if (StagedScatter<Place>::is_wanted(options)) {
      staged_ = std::make_unique<StagedScatter<Place>>(grid.levels, plan, policies,
                                                       options.gradient_codec);
    }
    Group<Place> const& first =
        grid.levels.has_two && grid.shard.size() > 1 ? grid.levels.within : grid.reducing();
    first.reserve_scratch(scratch_bytes(plan, policies, options), side_);
  }

  static std::size_t bytes_needed(int ranks, ShardingPlan const& plan,
                                  Policies<Place> const& policies, ShardingOptions const& options) {
    bool const is_hybrid = plan.shards > 1 && plan.shards < ranks;
    Index const slices = (is_hybrid ? 1 : 0) + (is_indirect(policies, options) ? 1 : 0);
    std::size_t const first = scratch_bytes(plan, policies, options);
    bool const crosses_natively =
        options.ranks_per_host != 0 && options.gradient_codec == BlockCodec::none;
    return bytes_of(slices * plan.largest_slice(), DType::float32) + first +
           (is_hybrid ? first / static_cast<std::size_t>(plan.shards) : 0) +
           (crosses_natively ? first / static_cast<std::size_t>(options.ranks_per_host) : 0) +
           StagedScatter<Place>::bytes_needed(plan, options, policies.param);
  }

  /// Collective. `whole` is in the parameter dtype, or in fp32.
  void reduce(std::size_t unit, FloatArray whole, FlatParamHandle<Place> const& handle,
              Ledger<Place> const& ledger, bool accumulate) {
    FlatLayout const& layout = handle.layout();
    FloatArray const shard{handle.gradient_slice(), handle.options().gradient_dtype};
    bool const is_direct = sum_.size() == 0;
    std::span<float> const out{is_direct ? static_cast<float*>(shard.data) : sum_.data(),
                               static_cast<std::size_t>(layout.slice_size())};
    if (accumulate && !is_direct) load(out, shard);

    ReduceOptions const along{.weights = ledger.shard_weights(), .label = layout.name()};
    ReduceOptions const down{
        .accumulate = accumulate, .weights = ledger.replica_weights(), .label = layout.name()};
    if (grid_.replicate.size() == 1) {
      scatter(unit, whole, out, {along.op, accumulate, along.weights, along.label});
    } else if (grid_.shard.size() == 1) {
      policies_.for_dtype(whole.dtype).all_reduce(grid_.replicate, whole.data, out, down, side_);
    } else {
      scatter(unit, whole, {row_mean_.data(), out.size()}, along);
      policies_.of_floats.all_reduce(grid_.replicate, row_mean_.data(), out, down, side_);
    }

    if (is_direct) return;
    if (shard.dtype == DType::float32)
      return Place::copy(shard.data, out.data(), out.size_bytes(), side_);
    auto const position = static_cast<std::uint32_t>(layout.slice(grid_.shard.rank()).begin);
    Loops<Place>::for_each_pack(side_, layout.slice_size(),
                                Narrow{out.data(), shard, position, ledger.exchanges()});
  }

  [[nodiscard]] std::size_t widened_bytes() const { return staged_ ? staged_->widened_bytes() : 0; }

 private:
  static bool is_indirect(Policies<Place> const& policies, ShardingOptions const& options) {
    return policies.is_offloaded || options.gradient_dtype != DType::float32;
  }

  /// What the largest unit's first reduction takes beside its buffer, if that grows with the unit.
  static std::size_t scratch_bytes(ShardingPlan const& plan, Policies<Place> const& policies,
                                   ShardingOptions const& options) {
    bool const is_encoded_at_once =
        options.gradient_codec != BlockCodec::none && options.ranks_per_host == 0;
    if (!policies.is_native || is_encoded_at_once) return 0;
    return native_scratch_bytes(std::ranges::max(plan.gradients.sizes), policies.reduce);
  }

  void load(std::span<float> sum, FloatArray shard) const {
    if (shard.dtype == DType::float32)
      return Place::copy(sum.data(), shard.data, sum.size_bytes(), side_);
    Loops<Place>::for_each_pack(side_, std::ssize(sum), Convert{shard, {sum.data()}});
  }

  void scatter(std::size_t unit, FloatArray whole, std::span<float> out,
               ReduceOptions const& options) {
    if (staged_) return staged_->reduce(unit, whole, out, options);
    policies_.for_dtype(whole.dtype).reduce_scatter(grid_.shard, whole.data, out, options, side_);
  }

  Grid<Place> const& grid_;
  Policies<Place> policies_;
  StreamRef<Place> side_;
  Buffer<float, Place> row_mean_;
  Buffer<float, Place> sum_;
  std::unique_ptr<StagedScatter<Place>> staged_;
};

}  // namespace shardlib::detail
