#pragma once

#include <shardlib/fsdp/flat_unit.hpp>
#include <shardlib/fsdp/plan.hpp>
#include <shardlib/fsdp/shard_groups.hpp>

#include <algorithm>
#include <span>
#include <vector>

namespace shardlib::detail {

inline bool stages_gathers(ShardingOptions const& options) {
  return options.gather_codec != BlockCodec::none || has_two_levels(options);
}

/// What a `StagedGather` allocates: room for the largest unit, and then each unit's host copy.
inline std::size_t staged_gather_bytes(ShardingPlan const& plan, ShardingOptions const& options,
                                       DType dtype) {
  if (!stages_gathers(options)) return 0;
  Index const hosts = options.host_copy ? host_mesh(options, plan.shard_ranks).size("host") : 0;
  Index bytes =
      plan.shard_ranks * travelling_bytes(plan.largest_slice(), dtype, options.gather_codec);
  for (UnitLayout const& unit : plan.units)
    bytes += hosts * travelling_bytes(unit.trained.slice_size(), dtype, options.gather_codec);
  return static_cast<std::size_t>(bytes);
}

/// A gather that is encoded, or has two levels. Slices first cross between hosts, each to one rank
/// of every host, and ranks then pool these columns within their host. A column that is kept is the
/// second copy of ZeRO++ (Wang and others, 2023): until the weights change, nothing crosses again.
template <class Place>
class StagedGather {
 public:
  /// Collective.
  StagedGather(Levels<Place> const& levels, ShardingPlan const& plan,
               ShardingOptions const& options, DType dtype)
      : levels_{levels},
        stream_{gather_stream_of(levels.across)},
        memory_{levels.within.template allocate_symmetric<std::byte>(
            static_cast<Index>(staged_gather_bytes(plan, options, dtype)))} {
    auto const slice_bytes = [&](Index slice) {
      return travelling_bytes(slice, dtype, options.gather_codec);
    };
    std::byte* next = memory_.data() + plan.shard_ranks * slice_bytes(plan.largest_slice());
    for (UnitLayout const& unit : plan.units) {
      if (options.host_copy)
        copies_.push_back(
            {std::exchange(next, next + levels.hosts() * slice_bytes(unit.trained.slice_size()))});
    }
  }

  [[nodiscard]] std::size_t bytes() const { return memory_.bytes(); }

  void forget_copies() {
    for (HostCopy& copy : copies_) copy.is_fresh = false;
  }

  /// Collective, on the gather stream. `whole` gets the unit in the parameter dtype.
  void gather(std::size_t unit, FlatParam<Place> const& flat, void* whole) {
    std::size_t const pitch = stage(unit, flat);
    if (flat.format().codec == BlockCodec::none) {
      return levels_.transpose(true, {whole, pitch, memory_.data(), pitch, pitch, 0}, stream_);
    }
    Loops<Place>::for_each_pack(stream_, flat.layout().size(),
                                DecodeSlices{{},
                                             runs_of(flat),
                                             levels_.hosts(),
                                             levels_.locals(),
                                             {whole, flat.format().param_dtype}});
  }

  /// The same gather, which leaves the unit encoded.
  void gather_codes(std::size_t unit, FlatParam<Place> const& flat, void* codes, void* scales) {
    std::size_t const pitch = stage(unit, flat);
    CodedRuns const runs = runs_of(flat);
    auto const code_bytes = static_cast<std::size_t>(detail::code_bytes(runs.codec, runs.length));
    std::size_t const scale_bytes = bytes_of(runs.length / block_size, DType::float32);
    levels_.transpose(true, {codes, code_bytes, runs[0].codes, pitch, code_bytes, 0}, stream_);
    levels_.transpose(true, {scales, scale_bytes, runs[0].scales, pitch, scale_bytes, 0}, stream_);
  }

 private:
  struct HostCopy {
    std::byte* column;
    bool is_fresh = false;
  };

  [[nodiscard]] CodedRuns runs_of(FlatParam<Place> const& flat) const {
    return {memory_.data(), flat.layout().slice_size(), flat.format().codec};
  }

  /// Brings all slices to the start of the memory, column by column, and returns the bytes of one.
  std::size_t stage(std::size_t unit, FlatParam<Place> const& flat) {
    std::span<std::byte const> const slice = flat.compute_slice();
    if (slice.empty()) return 0;
    std::size_t const column_bytes = slice.size() * static_cast<std::size_t>(levels_.hosts());
    std::span const all{memory_.data(), column_bytes * static_cast<std::size_t>(levels_.locals())};
    auto const local = static_cast<std::size_t>(levels_.has_two ? levels_.within.rank() : 0);
    std::span const column{
        copies_.empty() ? all.data() + local * column_bytes : copies_[unit].column, column_bytes};
    if (copies_.empty() || !std::exchange(copies_[unit].is_fresh, true)) {
      std::span const own = column.subspan(
          slice.size() * static_cast<std::size_t>(levels_.across.rank()), slice.size());
      Place::copy(own.data(), slice.data(), slice.size(), stream_);
      levels_.across.all_gather(own, column, stream_, flat.layout().name());
    }
    if (levels_.has_two) levels_.within.all_gather(column, all, stream_, flat.layout().name());
    return slice.size();
  }

  Levels<Place> const& levels_;
  StreamRef<Place> stream_;
  Buffer<std::byte, Place> memory_;
  /// A column for each unit under `host_copy`, and otherwise none.
  std::vector<HostCopy> copies_;
};

}  // namespace shardlib::detail
