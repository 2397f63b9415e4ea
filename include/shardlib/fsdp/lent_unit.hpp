#pragma once

#include <shardlib/fsdp/unit_layout.hpp>

#include <optional>

namespace shardlib::detail {

/// Which of a tensor's arrays the engine asks for. It must name all that the tensor is cut by.
struct Portion {
  std::optional<Index> grain{};
  std::optional<Index> expert{};
  std::optional<int> source{};
};

/// What a `UnitView` borrows. The layouts and the buffers must outlive the view.
struct LentUnit {
  /// One dense array of a gathered unit.
  struct Located {
    void const* data;
    Shape shape;
    DType dtype;
    FlatLayout::Entry const* entry;
  };

  /// Frozen tensors are found only among weights.
  /// @{
  [[nodiscard]] bool has(TensorId id, bool are_weights) const;
  /// @throws UsageError that names the tensor, unless the unit `has` it.
  [[nodiscard]] FlatLayout::Entry const& entry_of(TensorId id, bool are_weights) const;
  [[nodiscard]] Located locate(TensorId id, Portion const& portion, bool are_weights) const;
  /// @}

  /// @throws UsageError if the buffers have been freed.
  void require_live(bool are_weights) const;
  /// @throws UsageError if some trained tensors are not in the one flat buffer.
  void require_flat() const;

  UnitLayout const* layout;
  Gathered buffers;
  /// If set, the lender counts here how often it has freed the buffers, so a stale view can tell.
  Index const* frees = nullptr;
  Index frees_when_lent = 0;
  /// The unit's experts, if they are a class of their own. Their gradients are a whole flat buffer
  /// for each of the `sources`.
  UnitLayout const* expert_layout = nullptr;
  Gathered expert_buffers{};
  int sources = 1;
  /// The stage whose backward pass these gradients are for.
  std::optional<int> stage{};

 private:
  [[nodiscard]] bool is_expert(TensorId id) const {
    return expert_layout != nullptr && expert_layout->find(id) != nullptr;
  }
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/lent_unit.ipp>
#endif
