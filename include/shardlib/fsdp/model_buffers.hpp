#pragma once

#include <shardlib/fsdp/flat_slices.hpp>
#include <shardlib/tensor/flat_storage.hpp>

namespace shardlib::detail {

/// Some of a model's buffers, whole on every rank. Rank 0's are the ones that are saved.
template <class Place>
class ModelBuffers : public FlatSlices {
 public:
  /// Collective. `flat` has one slice, and must outlive this.
  ModelBuffers(Group<Place> const& world, FlatLayout const& flat, DType dtype) : FlatSlices{flat} {
    if (!flat.entries().empty())
      storage_ = FlatStorage<Place>::equal(world, flat.size(), dtype, Place::memory, flat.name());
    list_shards(0, {nullptr, {}, {}, storage_.data(), dtype, Place::memory, world.rank() == 0});
  }

  /// A buffer's shard, or null if the tensor is not among these.
  [[nodiscard]] Shard const* find(TensorId id) const {
    FlatLayout::Entry const* const entry = layout().find(id);
    return entry == nullptr ? nullptr : shards().data() + (entry - layout().entries().data());
  }

  [[nodiscard]] FloatArray values() const { return {storage_.data(), flat_shard().dtype}; }

 private:
  FlatStorage<Place> storage_;
};

}  // namespace shardlib::detail
