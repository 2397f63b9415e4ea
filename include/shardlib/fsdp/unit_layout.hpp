#pragma once

#include <shardlib/fsdp/flat_layout.hpp>

#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The addresses of a unit's whole flat buffers. A unit's gradients have only `trained`.
struct Gathered {
  void const* trained = nullptr;
  void const* frozen = nullptr;
  void const* typed = nullptr;
};

/// The names of all of a model's tensors, by id, so that an error can name one of another unit.
using TensorNames = std::shared_ptr<std::vector<std::string> const>;

TensorNames names_of(ModelInfo const& model);

/// A unit that has every tensor of the model.
UnitSpec whole_model(ModelInfo const& model, std::string name);

/// How tensors are cut: into the local ones of a place on the model axes, and those into slices.
struct Cutting {
  Cutting(int count = 1, MeshShape axes = {}, int own = 0)
      : slices{count}, grid{std::move(axes)}, place{own} {}

  int slices;
  MeshShape grid;
  int place;
  /// If set, it is only for the tensors that are split along this axis, or only for the others.
  std::string expert_axis{};
  bool is_for_experts = false;
};

/// Lays out those of a unit's tensors that have this role, and have or lack a dtype of their own.
FlatLayout layout_of_kind(ModelInfo const& model, UnitSpec unit, Cutting const& cutting,
                          TensorRole role, bool is_typed = false);

/// A line for each tensor, with all that ranks must agree on.
std::string describe_tensors(FlatLayout const& layout, TensorRole role);

/// A unit's three flat buffers. When the unit is gathered into one place, they lie in this order.
struct UnitLayout {
  /// It leaves out the unit's buffers, which are never sharded.
  UnitLayout(ModelInfo const& model, UnitSpec const& unit, Cutting const& cutting, DType param,
             TensorNames all_names);

  [[nodiscard]] std::string const& name() const { return trained.name(); }
  /// The size of all three buffers together, in elements of the parameter dtype.
  [[nodiscard]] Index gathered_size() const;
  /// Where the three buffers start in memory of `gathered_size()` elements.
  [[nodiscard]] Gathered split(void const* memory) const;
  [[nodiscard]] std::string describe() const;

  /// A tensor's entry in any of the three, or null.
  [[nodiscard]] FlatLayout::Entry const* find(TensorId id) const;
  /// @throws UsageError that names the tensor, if it is frozen or in another unit.
  [[nodiscard]] FlatLayout::Entry const& trained_entry(TensorId id) const;

  DType param_dtype;
  FlatLayout trained;
  /// The tensors of `Model::freeze`, which have the parameter dtype.
  FlatLayout frozen;
  /// The tensors of `Model::add_frozen`, as bytes, so that one gather serves all of their dtypes.
  FlatLayout typed;
  TensorNames names;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/fsdp/unit_layout.ipp>
#endif
