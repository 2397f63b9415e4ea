#pragma once

#include <shardlib/fsdp/initial_values.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// Some of a model's buffers, whole on every rank. Rank 0's are the ones that are saved.
template <class Place>
class ModelBuffers {
 public:
  /// Collective. `layout` has one slice, and must outlive this.
  ModelBuffers(Group<Place> const& world, FlatLayout const& layout, DType dtype)
      : world_{world}, layout_{layout} {
    if (layout.entries().empty()) return;
    storage_ = FlatStorage<Place>::equal(world, layout.size(), dtype, Place::memory, layout.name());

    flat_ = {nullptr, {}, {}, storage_.data(), dtype, Place::memory, world.rank() == 0};
    for (FlatLayout::Entry const& entry : layout.entries()) {
      shards_.push_back(shard_in_slice(layout, entry, 0, flat_));
    }
  }

  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }

  [[nodiscard]] Shard const* find(TensorId id) const {
    FlatLayout::Entry const* const entry = layout_.find(id);
    return entry == nullptr ? nullptr : shards_.data() + (entry - layout_.entries().data());
  }

  void initialise(ShardFiller fill) { fill_slice(world_, layout_, 0, flat_, fill); }

  [[nodiscard]] FloatArray values() const { return {flat_.data, flat_.dtype}; }

 private:
  Group<Place> world_;
  FlatLayout const& layout_;
  FlatStorage<Place> storage_;

  Shard flat_;
  std::vector<Shard> shards_;
};

}  // namespace shardlib::detail
