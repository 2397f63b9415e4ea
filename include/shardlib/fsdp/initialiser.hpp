#pragma once

#include <shardlib/comm/any_group.hpp>
#include <shardlib/fsdp/flat_slices.hpp>
#include <shardlib/fsdp/options.hpp>
#include <shardlib/fsdp/policies.hpp>
#include <shardlib/kernels/scale.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// Where a model's first values come from. It borrows all of them.
struct InitialValues {
  ModelInfo const& model;
  InitRunner run_init;
  std::uint64_t seed;
  /// If set, what it writes counts over the init ops.
  RangeReader const& reader;
  /// Rank 0 reads for all ranks.
  bool follows_rank_0 = false;
};

/// Gives a tensor's shards their first values, on the group's stream. They are fp32 and in the
/// placement's memory, unless the tensor has a dtype of its own. It is collective if ranks follow
/// rank 0.
void fill_shards(AnyGroup const& group, InitialValues const& from, TensorId id,
                 std::span<Shard const> shards);

/// Collective. Gives each replica the values of its primary, on the group's stream. A function that
/// gives first values may draw them from a generator, and so answer each rank otherwise.
void copy_primaries(AnyGroup const& group, std::span<Shard const> shards);

/// Collective. Fills the slices of flat buffers, but not yet their compute copies. Init ops are
/// compiled only for fp32 in the placement's memory, so other slices pass through such a copy.
template <class Place>
void initialise_slices(Group<Place> const& group, std::span<FlatSlices const* const> all,
                       InitialValues const& from) {
  AnyGroup const any_group{group};
  auto const fill_all = [&] {
    for (FlatSlices const* const slices : all) {
      Shard const& slice = slices->flat_shard();
      bool const is_staged = is_training_dtype(slice.dtype) &&
                             (slice.dtype != DType::float32 || slice.memory != Place::memory);
      auto const staged = local_buffer<float>(group, is_staged ? slices->layout().slice_size() : 0);
      Place::zero(staged.data(), staged.bytes(), group.stream());
      for (FlatLayout::Entry const& entry : slices->layout().entries()) {
        std::vector<Shard> shards;
        for (Shard shard : slices->shards_of(entry)) {
          if (is_staged) {
            shard.data = staged.data() + slices->offset_of(shard);
            shard.dtype = DType::float32;
            shard.memory = Place::memory;
          }
          shards.push_back(shard);
        }
        fill_shards(any_group, from, entry.id, shards);
      }
      if (!is_staged) continue;
      Loops<Place>::for_each_pack(group.stream(), staged.size(),
                                  Convert{{staged.data()}, {slice.data, slice.dtype}});
    }
  };
  // Ranks that follow rank 0 meet at every run, and learn of errors there.
  if (from.follows_rank_0) return fill_all();
  group.host().together("the initial values", fill_all);
}

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/initialiser.ipp>
#endif
