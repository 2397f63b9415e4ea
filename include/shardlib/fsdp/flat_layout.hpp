#pragma once

#include <shardlib/fsdp/wrap.hpp>
#include <shardlib/tensor/model.hpp>

#include <span>
#include <string>
#include <vector>

namespace shardlib {

/// Where a unit's tensors lie in one flat buffer that is cut into equal slices.
///
/// Each tensor starts on a multiple of 64 elements and each slice is a multiple of 64 long, so a
/// 64-element block of a tensor has one owner however many ranks there are.
class FlatLayout {
 public:
  /// One tensor's place. It lasts as long as the layout.
  struct Entry {
    /// As the model has them. The names and the original shape are copies.
    /// @{
    TensorId id;
    TensorInfo info;
    /// @}
    /// Its elements in the flat buffer.
    Range range;
  };

  /// Tensors keep the model's order. It never communicates, and keeps no reference to `model`.
  /// @throws UsageError if `slices` is below 1, or a tensor is listed twice.
  FlatLayout(ModelInfo const& model, UnitSpec unit, int slices);

  /// The unit's.
  [[nodiscard]] std::string const& name() const { return name_; }
  /// In order of id, which is their order in the buffer.
  [[nodiscard]] std::span<Entry const> entries() const { return entries_; }
  /// One for each rank that shares the unit.
  [[nodiscard]] int slices() const { return slices_; }
  /// In elements, padding included.
  [[nodiscard]] Index slice_size() const { return slice_size_; }
  /// Elements of the whole buffer, padding included.
  [[nodiscard]] Index size() const { return slice_size_ * slices_; }
  /// A rank's elements of the buffer. `rank` counts among those that share the unit.
  [[nodiscard]] Range slice(int rank) const { return detail::chunk(size(), slice_size_, rank); }

  /// The row-major elements of a tensor that lie in a rank's slice.
  [[nodiscard]] Range part(Entry const& entry, int rank) const;

  /// Null if the tensor is elsewhere.
  [[nodiscard]] Entry const* find(TensorId id) const;

  /// A reference that lasts as long as the layout.
  /// @throws UsageError if the tensor is in another unit.
  Entry const& operator[](TensorId id) const {
    if (Entry const* const entry = find(id)) return *entry;
    throw UsageError("tensor number ", id.index, " of the model is not in unit ",
                     detail::quote(name_),
                     ", or is frozen and has no gradient. Acquire the unit that `unit_of` names; "
                     "a tensor that is tied across units is in the one around them.");
  }

 private:
  std::string name_;
  int slices_;
  Index slice_size_ = 0;
  std::vector<Entry> entries_;
};

namespace detail {

/// Where a unit's two flat buffers are.
struct Gathered {
  void const* trained;
  void const* frozen;
};

}  // namespace detail

template <class ParamType, class Place>
class ShardedModel;

/// A unit's whole tensors, by id. It borrows flat buffers, and is cheap to copy.
template <class T>
class UnitView {
 public:
  /// In its original shape, and valid as long as the buffers are.
  /// @throws UsageError unless it `has` the tensor.
  TensorView<T> operator[](TensorId id) const {
    if (auto const* const frozen = find_frozen(id)) {
      return {frozen_flat_ + frozen->range.begin, frozen->info.shape};
    }
    FlatLayout::Entry const& entry = (*layout_)[id];
    return {flat_ + entry.range.begin, entry.info.shape};
  }

  /// A view of gradients lacks the tensors that the model froze.
  [[nodiscard]] bool has(TensorId id) const {
    return layout_->find(id) != nullptr || find_frozen(id) != nullptr;
  }

  /// Of the trained tensors.
  [[nodiscard]] FlatLayout const& layout() const { return *layout_; }

  /// The whole buffer of that layout. What its padding holds never matters.
  [[nodiscard]] std::span<T> flat() const {
    return {flat_, static_cast<std::size_t>(layout_->size())};
  }

 private:
  template <class, class>
  friend class ShardedModel;

  /// Each buffer has its layout's `size()` elements. Layouts and buffers must outlive the view.
  UnitView(FlatLayout const& layout, T* flat, FlatLayout const* frozen_layout = nullptr,
           T* frozen_flat = nullptr)
      : layout_{&layout}, flat_{flat}, frozen_layout_{frozen_layout}, frozen_flat_{frozen_flat} {}

  [[nodiscard]] FlatLayout::Entry const* find_frozen(TensorId id) const {
    return frozen_layout_ == nullptr ? nullptr : frozen_layout_->find(id);
  }

  FlatLayout const* layout_;
  T* flat_;
  FlatLayout const* frozen_layout_;
  T* frozen_flat_;
};

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/flat_layout.ipp>
#endif
