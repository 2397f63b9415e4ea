#pragma once

#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/policies.hpp>
#include <shardlib/fsdp/shard_groups.hpp>
#include <shardlib/kernels/block_codec.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// Zeroes the rest of the block in which a tensor ends.
struct ZeroPadding {
  Index const* ends;
  FloatArray flat;

  SHARDLIB_HOST_DEVICE void operator()(Index tensor) const {
    for (Index i = ends[tensor]; i % block_size != 0; ++i) ScalarPack{0}.store(flat, i);
  }
};

inline bool stages_reductions(ShardingOptions const& options) {
  return options.gradient_codec != BlockCodec::none || has_two_levels(options);
}

/// The elements of the buffers of a `StagedScatter`, which are sized for the largest unit.
struct ScatterSizes {
  ScatterSizes(ShardingPlan const& plan, ShardingOptions const& options) {
    Index const hosts = host_mesh(options, plan.shard_ranks).size("host");
    if (has_two_levels(options)) {
      transposed = plan.shard_ranks * plan.largest_slice();
      host_sums = hosts * plan.largest_slice();
    }
    if (options.gradient_codec != BlockCodec::none)
      coded = hosts * CodedRuns{nullptr, plan.largest_slice(), options.gradient_codec}.run_bytes();
  }

  [[nodiscard]] std::size_t bytes(DType param_dtype) const {
    return bytes_of(transposed, param_dtype) + bytes_of(host_sums, DType::float32) +
           bytes_of(2 * coded, DType::uint8);
  }

  Index transposed = 0;
  Index host_sums = 0;
  Index coded = 0;
};

/// A reduce-scatter that is encoded, or has two levels. Ranks first sum exactly within their host,
/// so that only a host's sum is encoded and crosses to the slice's owner, which adds in fp32.
template <class Place>
class StagedScatter {
 public:
  /// Collective. It is ready once the group's stream has been waited for.
  StagedScatter(Levels<Place> const& levels, ShardingPlan const& plan,
                Policies<Place> const& policies, ShardingOptions const& options)
      : levels_{levels},
        policies_{policies},
        codec_{options.gradient_codec},
        side_{levels.across.side_stream()},
        sizes_{plan, options},
        transposed_{levels.within.template allocate_symmetric<std::byte>(
            static_cast<Index>(bytes_of(sizes_.transposed, policies.param)))},
        host_sums_{levels.across.template allocate_symmetric<float>(sizes_.host_sums)},
        coded_{levels.across.template allocate_symmetric<std::byte>(2 * sizes_.coded)} {
    std::vector<Index> ends;
    for (UnitLayout const& unit : plan.units) {
      first_ends_.push_back(ends.size());
      for (FlatLayout::Entry const& entry : unit.trained.entries()) {
        for (FlatLayout::Array const& array : entry.arrays) ends.push_back(array.range.end);
      }
    }
    first_ends_.push_back(ends.size());
    ends_ = local_buffer<Index>(levels.across, std::ssize(ends));
    Place::copy(ends_.data(), ends.data(), ends_.bytes(), levels.across.stream());
  }

  /// Collective, on the side stream. The options' weights are those of all ranks that share the
  /// unit.
  void reduce(std::size_t unit, FloatArray whole, std::span<float> out, ReduceOptions options) {
    if (codec_ != BlockCodec::none) {  // what the padding holds would enter a block's scale
      shardlib::for_each(side_, static_cast<Index>(first_ends_[unit + 1] - first_ends_[unit]),
                         ZeroPadding{ends_.data() + first_ends_[unit], whole});
    }
    if (levels_.has_two) {
      whole = {sum_within_host(whole, out.size(), options)};
      options.weights = nullptr;
    }
    if (codec_ == BlockCodec::none) {
      return policies_.of_floats.reduce_scatter(levels_.across, whole.data, out, options, side_);
    }
    CodedRuns const sent{coded_.data(), std::ssize(out), codec_};
    CodedRuns const received{coded_.data() + sizes_.coded, sent.length, codec_};
    auto const bytes = static_cast<std::size_t>(levels_.hosts() * sent.run_bytes());
    Loops<Place>::for_each_row(side_, levels_.hosts() * sent.length / block_size,
                               EncodeBlocks{whole, sent[0], sent.length});
    levels_.across.all_to_all(std::span{sent.data, bytes}, std::span{received.data, bytes}, side_);
    Loops<Place>::for_each_pack(
        side_, sent.length,
        FoldDecoded{
            {}, received, levels_.hosts(), out.data(), options.weights, options.accumulate});
  }

  /// The bytes that `no_sync` has added to those of `ScatterSizes`.
  [[nodiscard]] std::size_t widened_bytes() const { return widened_.bytes(); }

 private:
  /// Returns this host's weighted sum of the slices of this rank's column.
  float* sum_within_host(FloatArray whole, std::size_t slice, ReduceOptions const& options) {
    bool const is_widened = whole.dtype != policies_.param;  // as the sums of no_sync are
    if (is_widened && widened_.size() == 0)
      widened_ = levels_.within.template allocate_symmetric<float>(sizes_.transposed);
    void* const columns = is_widened ? static_cast<void*>(widened_.data()) : transposed_.data();
    std::size_t const bytes = slice * size_of(whole.dtype);
    levels_.transpose(false, {columns, bytes, whole.data, bytes, bytes, 0}, side_);
    policies_.for_dtype(whole.dtype)
        .reduce_scatter(levels_.within, columns,
                        {host_sums_.data(), slice * static_cast<std::size_t>(levels_.hosts())},
                        {.weights = options.weights + levels_.across.rank() * levels_.locals(),
                         .label = options.label},
                        side_);
    return host_sums_.data();
  }

  Levels<Place> const& levels_;
  Policies<Place> policies_;
  BlockCodec codec_;
  StreamRef<Place> side_;
  ScatterSizes sizes_;
  Buffer<std::byte, Place> transposed_;
  Buffer<float, Place> widened_;
  Buffer<float, Place> host_sums_;
  /// The codes that are sent, and after them those that arrive.
  Buffer<std::byte, Place> coded_;
  /// Where each tensor ends in its unit, and where each unit's tensors start in that list.
  Buffer<Index, Place> ends_;
  std::vector<std::size_t> first_ends_;
};

}  // namespace shardlib::detail
