#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/fsdp/flat_layout.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/kernels/scale.hpp>
#include <shardlib/tensor/shard_io.hpp>

#include <algorithm>
#include <vector>

// How a flat buffer gets its first values.

namespace shardlib::detail {

/// Writes a tensor's values into an fp32 shard in the placement's memory, on the group's stream.
using ShardFiller = Callback<void(TensorId, Shard const&)>;

/// A rank's piece of one tensor, in the memory of its `slice`.
inline Shard shard_in_slice(FlatLayout const& layout, FlatLayout::Entry const& entry, int rank,
                            Shard slice) {
  Range const held = layout.slice(rank);
  slice.tensor = &entry.info;
  slice.box = Box::whole(entry.info.shape);
  slice.part = layout.part(entry, rank);
  slice.data = advance(slice.data, clamp(entry.range, held).begin - held.begin, slice.dtype);
  return slice;
}

/// Fills a slice of any dtype and memory, through a passing fp32 copy if it needs one.
template <class Place>
void fill_slice(Group<Place> const& group, FlatLayout const& layout, int rank, Shard const& slice,
                ShardFiller fill) {
  bool const is_direct = slice.dtype == DType::float32 && slice.memory == Place::memory;
  auto const staged = local_buffer<float>(group, is_direct ? 0 : layout.slice_size());
  Place::zero(staged.data(), staged.bytes(), group.stream());
  Shard const target{.box = {},
                     .part = {},
                     .data = is_direct ? slice.data : staged.data(),
                     .memory = Place::memory};
  for (FlatLayout::Entry const& entry : layout.entries()) {
    fill(entry.id, shard_in_slice(layout, entry, rank, target));
  }
  Loops<Place>::for_each_pack(group.stream(), staged.size(),
                              Convert{{staged.data()}, {slice.data, slice.dtype}});
}

inline void read_own_values(AnyGroup const& group, RangeReader const& reader, Shard const& shard) {
  write_shard(group, shard, [&](Range range, void* values) {
    reader(*shard.tensor, range,
           {static_cast<float*>(values), static_cast<std::size_t>(range.size())});
  });
}

/// Collective. Rank 0 reads the whole tensor, and each rank keeps its part.
inline void read_rank_0_values(AnyGroup const& group, RangeReader const& reader,
                               Shard const& shard) {
  constexpr std::string_view what = "rank 0's initial values";
  constexpr auto longest = static_cast<Index>(default_staging_bytes / sizeof(float));
  Index const count = shard.tensor->shape.numel();
  std::vector<float> values;
  for (Index first = 0; first < count; first += longest) {
    Range const run{first, std::min(count, first + longest)};
    values.resize(static_cast<std::size_t>(run.size()));
    group.host().together(what, [&] {
      if (group.rank() == 0) reader(*shard.tensor, run, values);
    });
    std::size_t const bytes = bytes_of(run.size(), DType::float32);
    state_of(group).transport().host_broadcast(host_call(what, bytes), {values.data(), bytes}, 0);
    Range const own = clamp(shard.part, run);
    if (own.empty()) continue;
    group.synchronize();
    state_of(group).copy(static_cast<float*>(shard.data) + (own.begin - shard.part.begin),
                         values.data() + (own.begin - run.begin),
                         bytes_of(own.size(), DType::float32));
  }
}

}  // namespace shardlib::detail
