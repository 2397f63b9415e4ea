#pragma once

#include <shardlib/fsdp/initial_values.hpp>
#include <shardlib/tensor/flat_storage.hpp>

#include <span>
#include <vector>

namespace shardlib::detail {

/// The mean of a sum over the ranks that had data. If none had, the values stay.
struct WriteMean {
  float const* sums;
  float const* count;
  FloatArray values;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    if (*count != 0) ScalarPack{sums[i] / *count}.store(values, i);
  }
};

struct WriteOne {
  float* one;
  SHARDLIB_HOST_DEVICE void operator()(Index /*thread*/) const { *one = 1; }
};

/// Some of a model's buffers, whole on every rank. Rank 0's are the ones that are saved.
template <class Place>
class ModelBuffers {
 public:
  static std::size_t bytes_needed(FlatLayout const& layout, DType dtype, bool averages) {
    return bytes_of(layout.size(), dtype) + bytes_of(sum_count(layout, averages), DType::float32);
  }

  /// Collective. `layout` has one slice, and must outlive this.
  ModelBuffers(Group<Place> const& world, FlatLayout const& layout, DType dtype, bool averages)
      : world_{world}, layout_{layout} {
    if (layout.entries().empty()) return;
    storage_ = FlatStorage<Place>::equal(world, layout.size(), dtype, Place::memory, layout.name());
    sums_ = world.template allocate<float>(sum_count(layout, averages));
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

  /// Collective. `had_data` has 1 or 0 for each rank.
  void average(float const* had_data, StreamRef<Place> stream) {
    if (sums_.size() == 0) return;
    FloatArray const values{flat_.data, flat_.dtype};
    float* const count = sums_.data() + layout_.size();
    Loops<Place>::for_each_pack(stream, layout_.size(), Convert{values, {sums_.data()}});
    shardlib::for_each(stream, 1, WriteOne{count});
    world_.all_reduce(sums_, sums_, {.weights = had_data, .label = "the buffers"}, stream);
    shardlib::for_each(stream, layout_.size(), WriteMean{sums_.data(), count, values});
  }

 private:
  /// The last one counts the ranks.
  static Index sum_count(FlatLayout const& layout, bool averages) {
    return averages && layout.size() > 0 ? layout.size() + 1 : 0;
  }

  Group<Place> world_;
  FlatLayout const& layout_;
  FlatStorage<Place> storage_;
  Buffer<float, Place> sums_;
  Shard flat_;
  std::vector<Shard> shards_;
};

}  // namespace shardlib::detail
