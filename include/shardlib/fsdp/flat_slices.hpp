#pragma once

#include <shardlib/fsdp/flat_layout.hpp>

#include <memory>
#include <span>
#include <vector>

namespace shardlib {

/// What one rank stores of a flat buffer: its slice of the master and its slice of the gradient,
/// with a name table over them. All that it returns lasts as long as the model or the handle.
class FlatSlices {
 public:
  /// Where each tensor lies in the whole buffer.
  [[nodiscard]] FlatLayout const& layout() const { return *layout_; }

  /// Which of the layout's slices this is.
  [[nodiscard]] int slice_number() const { return slice_number_; }

  /// This rank's shards, in the order of the layout. Many are empty. A tensor has one, unless a
  /// mesh splits it segment by segment, or it is cut into grains.
  [[nodiscard]] std::span<Shard const> shards() const { return shards_; }
  /// Those of one of the layout's entries, of which there is at least one.
  [[nodiscard]] std::span<Shard const> shards_of(FlatLayout::Entry const& entry) const;
  /// The part of its local tensor that one of `shards()` lies in.
  [[nodiscard]] LocalTensor::Part const& part_of(Shard const& shard) const {
    return *parts_.data()[&shard - shards_.data()];
  }
  /// The same shards with their gradients. Frozen tensors have none.
  [[nodiscard]] std::span<Parameter const> parameters() const { return parameters_; }
  /// The slice as a shard of one flat tensor, of the layout's `joint_shape()`.
  [[nodiscard]] Shard const& flat_shard() const { return flat_shard_; }

  /// This rank's `layout().slice_size()` elements, in `master_dtype` and `gradient_dtype`. They are
  /// in the placement's memory unless they are offloaded.
  /// @{
  [[nodiscard]] void* master_slice() const { return flat_shard_.data; }
  [[nodiscard]] void* gradient_slice() const { return gradient_slice_; }
  /// @}

  /// Where one of `shards()` starts in the slice, in elements of the flat buffer.
  [[nodiscard]] Index offset_of(Shard const& shard) const;

 protected:
  /// `layout` must outlive this.
  explicit FlatSlices(FlatLayout const& layout) : layout_{&layout} {}

  /// Lists the shards of that rank's slice, whose data, dtype, memory and flags `slice` gives.
  void list_shards(int rank, Shard const& slice);

  /// A class that owns gradients fills these in.
  /// @{
  std::vector<Parameter> parameters_;
  void* gradient_slice_ = nullptr;
  /// @}

 private:
  /// Lists the row-major elements `held` of an array, which lie from `first.data` on.
  void list_runs(FlatLayout::Array const& array, Range held, Shard const& first);

  FlatLayout const* layout_;
  int slice_number_ = 0;
  std::vector<Shard> shards_;
  std::vector<LocalTensor::Part const*> parts_;
  /// Where each entry's shards start, and at the end the count of all.
  std::vector<std::size_t> first_shards_{0};
  /// It is on the heap, so that `flat_shard_` keeps pointing at it when this moves.
  std::unique_ptr<TensorInfo const> flat_info_;
  Shard flat_shard_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/flat_slices.ipp>
#endif
