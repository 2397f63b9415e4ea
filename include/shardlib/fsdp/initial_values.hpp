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

/// Gives a tensor what a `RangeReader` writes, and elsewhere what its init op makes.
class InitialReader {
 public:
  /// `run_init` fills a shard on the group's stream.
  InitialReader(AnyGroup const& group, RangeReader const& reader, Shard const& shard,
                Callback<void(Shard const&)> run_init)
      : group_{group}, reader_{reader}, shard_{shard}, run_init_{run_init} {}

  void read_own() {
    for (Index first = shard_.part.begin; first < shard_.part.end; first += longest) {
      Range const run = begin_run(first, shard_.part.end);
      reader_(*shard_.tensor, run, values_);
      keep(run, values_);
    }
  }

  /// Collective. Rank 0 reads the whole tensor, and each rank keeps its part.
  void read_rank_0s() {
    constexpr std::string_view what = "rank 0's initial values";
    Index const count = shard_.tensor->shape.numel();
    for (Index first = 0; first < count; first += longest) {
      Range const run = begin_run(first, count);
      group_.host().together(what, [&] {
        if (group_.rank() == 0) reader_(*shard_.tensor, run, values_);
      });
      group_.host().broadcast(what, Incoming{values_.data(), bytes_of(run.size(), DType::float32)},
                              0);
      Range const own = clamp(shard_.part, run);
      if (!own.empty())
        keep(own, std::span{values_}.subspan(static_cast<std::size_t>(own.begin - run.begin),
                                             static_cast<std::size_t>(own.size())));
    }
  }

 private:
  static constexpr auto longest = static_cast<Index>(default_staging_bytes / sizeof(float));
  /// A NaN that no computation gives.
  static constexpr std::uint32_t unwritten = 0x7fd1b0a7;

  static bool is_unwritten(float const& value) {
    return bit_cast<std::uint32_t>(value) == unwritten;
  }

  Range begin_run(Index first, Index end) {
    Range const run{first, std::min(end, first + longest)};
    values_.assign(static_cast<std::size_t>(run.size()), bit_cast<float>(unwritten));
    return run;
  }

  void keep(Range run, std::span<float> values) const {
    Shard part = shard_;
    part.part = run;
    part.data = static_cast<float*>(shard_.data) + (run.begin - shard_.part.begin);
    if (std::ranges::any_of(values, is_unwritten)) {
      run_init_(part);
      std::vector<float> made(values.size());
      group_.synchronize();
      group_.copy(made.data(), part.data, values.size_bytes());
      for (std::size_t i = 0; i < values.size(); ++i)
        values[i] = is_unwritten(values[i]) ? made[i] : values[i];
    }
    group_.synchronize();
    group_.copy(part.data, values.data(), values.size_bytes());
  }

  AnyGroup const& group_;
  RangeReader const& reader_;
  Shard const& shard_;
  Callback<void(Shard const&)> run_init_;
  std::vector<float> values_;
};

}  // namespace shardlib::detail
