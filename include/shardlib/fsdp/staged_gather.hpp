#pragma once

#include <shardlib/fsdp/flat_param_handle.hpp>
#include <shardlib/fsdp/levels.hpp>
#include <shardlib/fsdp/plan.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

/// A gather that is encoded, or has two levels. Slices first cross between hosts, each to one rank
/// of every host, and ranks then pool these columns within their host. A column that is kept is the
/// second copy of ZeRO++ (Wang and others, 2023): until the weights change, nothing crosses again.
template <class Place>
class StagedGather {
 public:
  static bool is_wanted(ShardingOptions const& options) {
    return options.gather_codec != BlockCodec::none || options.ranks_per_host != 0;
  }

  static std::size_t bytes_needed(ShardingPlan const& plan, ShardingOptions const& options,
                                  DType dtype) {
    if (!is_wanted(options)) return 0;
    Index const hosts = options.host_copy ? LevelShape{options, plan.shards}.hosts : 0;
    Index bytes = plan.shards * travelling_bytes(plan.largest_slice(), dtype, options.gather_codec);
    for (FlatLayout const& layout : plan.layouts) {
      bytes += hosts * travelling_bytes(layout.slice_size(), dtype, options.gather_codec);
    }
    return static_cast<std::size_t>(bytes);
  }

  /// Collective.
  StagedGather(Levels<Place> const& levels, ShardingPlan const& plan,
               ShardingOptions const& options, DType dtype)
      : levels_{levels},
        side_{levels.across.side_stream()},
        memory_{levels.within.template allocate_symmetric<std::byte>(
            static_cast<Index>(bytes_needed(plan, options, dtype)))} {
    auto const bytes = [&](Index slice) {
      return travelling_bytes(slice, dtype, options.gather_codec);
    };
    std::byte* next = memory_.data() + plan.shards * bytes(plan.largest_slice());
    for (FlatLayout const& layout : plan.layouts) {
      if (options.host_copy)
        copies_.push_back({std::exchange(next, next + levels.hosts * bytes(layout.slice_size()))});
    }
  }

  void forget_copies() {
    for (HostCopy& copy : copies_) copy.is_fresh = false;
  }

  /// Collective, on the side stream. `flat` gets the unit in the parameter dtype.
  void gather(std::size_t unit, FlatParamHandle<Place> const& handle, void* flat) {
    std::size_t const bytes = stage(unit, handle);
    if (handle.options().codec == BlockCodec::none) {
      return levels_.transpose(true, {flat, bytes, memory_.data(), bytes, bytes, 0}, side_);
    }
    Loops<Place>::for_each_pack(side_, handle.layout().size(),
                                DecodeSlices{{},
                                             runs_of(handle),
                                             levels_.hosts,
                                             levels_.locals,
                                             {flat, handle.options().param_dtype}});
  }

  /// The same, leaving the unit encoded.
  void gather_codes(std::size_t unit, FlatParamHandle<Place> const& handle, void* codes,
                    void* scales) {
    std::size_t const bytes = stage(unit, handle);
    CodedRuns const runs = runs_of(handle);
    auto const code_bytes = static_cast<std::size_t>(detail::code_bytes(runs.codec, runs.length));
    std::size_t const scale_bytes = bytes_of(runs.length / block_size, DType::float32);
    levels_.transpose(true, {codes, code_bytes, runs[0].codes, bytes, code_bytes, 0}, side_);
    levels_.transpose(true, {scales, scale_bytes, runs[0].scales, bytes, scale_bytes, 0}, side_);
  }

 private:
  struct HostCopy {
    std::byte* column;
    bool is_fresh = false;
  };

  [[nodiscard]] CodedRuns runs_of(FlatParamHandle<Place> const& handle) const {
    return {memory_.data(), handle.layout().slice_size(), handle.options().codec};
  }

  /// Brings all slices to the start of the memory, column by column, and returns the bytes of one.
  std::size_t stage(std::size_t unit, FlatParamHandle<Place> const& handle) {
    std::span<std::byte const> const slice = handle.travelling_slice();
    if (slice.empty()) return 0;
    std::size_t const column_bytes = slice.size() * static_cast<std::size_t>(levels_.hosts);
    std::span const all{memory_.data(), column_bytes * static_cast<std::size_t>(levels_.locals)};
    auto const local = static_cast<std::size_t>(levels_.has_two ? levels_.within.rank() : 0);
    std::span const column{
        copies_.empty() ? all.data() + local * column_bytes : copies_[unit].column, column_bytes};
    if (copies_.empty() || !std::exchange(copies_[unit].is_fresh, true)) {
      std::span const own = column.subspan(
          slice.size() * static_cast<std::size_t>(levels_.across.rank()), slice.size());
      Place::copy(own.data(), slice.data(), slice.size(), side_);
      levels_.across.all_gather(own, column, side_, handle.layout().name());
    }
    if (levels_.has_two) levels_.within.all_gather(column, all, side_, handle.layout().name());
    return slice.size();
  }

  Levels<Place> const& levels_;
  StreamRef<Place> side_;
  Buffer<std::byte, Place> memory_;
  /// By unit, if they are kept.
  std::vector<HostCopy> copies_;
};

}  // namespace shardlib::detail
