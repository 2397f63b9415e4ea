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

/// Gives shards their first values, on the group's stream.
class Initialiser {
 public:
  Initialiser(AnyGroup group, InitialValues const& from) : group_{std::move(group)}, from_{from} {}

  /// Collective. Runs `fill_all`, which calls `fill`. An error on any rank is thrown on all.
  void run(Callback<void()> fill_all) const;

  /// `shard` is fp32 and in the placement's memory, unless the tensor has a dtype of its own.
  void fill(TensorId id, Shard const& shard);

 private:
  /// Asks the reader for a run of a tensor. What it leaves out of `read_` is marked as unwritten.
  void read(TensorInfo const& tensor, Range run);
  /// These write `values` to a shard, and the tensor's init op where they are unwritten.
  void write_floats(TensorId id, Shard const& shard, std::span<float> values) const;
  void write_typed(TensorId id, Shard const& shard, std::span<float const> values) const;

  AnyGroup group_;
  InitialValues from_;
  std::vector<float> read_;
};

/// Collective. Fills the slices of flat buffers, but not yet their compute copies. Init ops are
/// compiled only for fp32 in the placement's memory, so other slices pass through such a copy.
template <class Place>
void initialise_slices(Group<Place> const& group, std::span<FlatSlices const* const> all,
                       InitialValues const& from) {
  Initialiser initialiser{group, from};
  initialiser.run([&] {
    for (FlatSlices const* const slices : all) {
      Shard const& slice = slices->flat_shard();
      bool const is_staged = is_training_dtype(slice.dtype) &&
                             (slice.dtype != DType::float32 || slice.memory != Place::memory);
      auto const staged = local_buffer<float>(group, is_staged ? slices->layout().slice_size() : 0);
      Place::zero(staged.data(), staged.bytes(), group.stream());
      for (std::size_t i = 0; i < slices->shards().size(); ++i) {
        Shard shard = slices->shards()[i];
        if (is_staged) {
          shard.data = staged.data() + slices->offset_of(shard);
          shard.dtype = DType::float32;
          shard.memory = Place::memory;
        }
        initialiser.fill(slices->layout().entries()[i].id, shard);
      }
      if (!is_staged) continue;
      Loops<Place>::for_each_pack(group.stream(), staged.size(),
                                  Convert{{staged.data()}, {slice.data, slice.dtype}});
    }
  });
}

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/initialiser.ipp>
#endif
