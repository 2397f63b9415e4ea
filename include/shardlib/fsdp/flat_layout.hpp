#pragma once

#include <shardlib/fsdp/wrap.hpp>
#include <shardlib/tensor/model.hpp>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// Where a unit's tensors lie in one flat buffer. The buffer is cut into equal slices, one for each
/// rank that shares it. That is the only meaning of "slice" in this folder.
///
/// Each tensor starts on a multiple of 64 elements and each slice is a multiple of 64 long, so a
/// 64-element block of a tensor has one owner however many ranks there are. Tensors that have a
/// dtype of their own share a buffer whose elements are bytes.
///
/// On a mesh the buffer holds a rank's local tensors, each at the same offset on every rank of a
/// pipeline stage.
class FlatLayout {
 public:
  /// One dense array of the buffer. It starts on a multiple of 64 elements.
  struct Array {
    LocalTensor local;  ///< What it holds of its tensor.
    Range range;        ///< The elements of the flat buffer that it takes.

    /// How often its parts take turns in memory: once, unless it joins them along an inner
    /// dimension.
    [[nodiscard]] Index outer_rows() const {
      Index rows = 1;
      for (int dim = 0; dim < local.joined_dim; ++dim) rows *= local.shape[dim];
      return rows;
    }
  };

  /// Where one tensor lies. An entry lasts as long as the layout.
  struct Entry {
    /// The tensor's number in its model, and a copy of its names and its shape.
    /// @{
    TensorId id;
    TensorInfo info;
    /// @}
    /// The elements of the flat buffer that the local tensor takes.
    Range range;
    /// The dtype that `Model::add_frozen` gave the tensor. `range` then counts bytes.
    std::optional<DType> own_dtype{};
    /// How the tensor lies on `grid()`.
    std::vector<AxisLayout> layouts{};
    /// What the buffer holds of it, which without a mesh is all. It is one local tensor, unless the
    /// model has grains.
    std::vector<LocalTensor> grains{};
    /// The arrays that hold those: one for each grain, or with `has_experts_apart` for each expert
    /// of each grain.
    std::vector<Array> arrays{};
    /// Whether it is split along the axis of the model's grains, and along another.
    /// @{
    bool is_in_grains = false;
    bool has_experts_apart = false;
    /// @}

    /// False if only other ranks' stages use it.
    [[nodiscard]] bool is_held() const { return grains.front().is_held; }
    /// Whether that stage uses it. Every stage uses a tensor that is placed at none.
    [[nodiscard]] bool is_at(int stage) const { return detail::is_at(layouts, stage); }
  };

  /// Tensors keep the model's order. It never communicates, and keeps no reference to `model`.
  /// The local tensors are those of one `place` on `grid`, which has the axes that tensors are
  /// placed on, with that of the stages first.
  /// @throws UsageError if `slices` is below 1, a tensor is listed twice, or only some of the
  /// tensors have a dtype of their own.
  FlatLayout(ModelInfo const& model, UnitSpec unit, int slices, MeshShape grid = {}, int place = 0);

  /// The name of the unit.
  [[nodiscard]] std::string const& name() const { return name_; }
  /// The tensors in order of id, which is their order in the buffer.
  [[nodiscard]] std::span<Entry const> entries() const { return entries_; }
  /// What the constructor was given.
  /// @{
  [[nodiscard]] MeshShape const& grid() const { return grid_; }
  [[nodiscard]] int place() const { return place_; }
  /// @}
  /// The elements up to the end of the last tensor, at the place of this stage where that is
  /// largest.
  [[nodiscard]] Index used_size() const { return used_size_; }
  /// The number of slices.
  [[nodiscard]] int slices() const { return slices_; }
  /// The elements of one slice, padding included.
  [[nodiscard]] Index slice_size() const { return slice_size_; }
  /// The elements of the whole buffer, padding included.
  [[nodiscard]] Index size() const { return slice_size_ * slices_; }
  /// A rank's elements of the buffer. `rank` counts among those that share the unit.
  [[nodiscard]] Range slice(int rank) const { return detail::chunk(size(), slice_size_, rank); }

  /// The buffers of all places make up one tensor, with no padding at their ends. It has a row for
  /// each place of a stage, in which the stages lie side by side. These are its shape, and this
  /// buffer's box in it.
  /// @{
  [[nodiscard]] Shape const& joint_shape() const { return joint_shape_; }
  [[nodiscard]] Box const& joint_box() const { return joint_box_; }
  /// @}

  /// The row-major elements of a local tensor, or of one of its arrays, that lie in a rank's slice.
  [[nodiscard]] Range part(Entry const& entry, int rank, std::size_t array = 0) const;

  /// The whole blocks that a tensor has of a rank's slice, counted from the start of that.
  [[nodiscard]] Range blocks_in_slice(Entry const& entry, int rank) const;

  /// A tensor's entry, or null if the tensor is not in this buffer.
  [[nodiscard]] Entry const* find(TensorId id) const;

  /// A tensor's entry.
  /// @throws UsageError if the tensor is not in this buffer.
  Entry const& operator[](TensorId id) const;

 private:
  std::string name_;
  int slices_;
  MeshShape grid_;
  int place_;
  Index used_size_ = 0;
  Index slice_size_ = 0;
  Shape joint_shape_;
  Box joint_box_;
  std::vector<Entry> entries_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/flat_layout.ipp>
#endif
