#pragma once

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/checkpoint/views.hpp>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardlib {

/// A copy of a state in memory. Device memory in it must not outlive the group.
struct StateDict {
  /// This rank's part of one tensor. Copies share its memory.
  struct Tensor {
    /// The shape of the whole tensor.
    Shape shape;
    DType dtype;    ///< The state's own, or the one that `cast_to` chose.
    Memory memory;  ///< The host's, unless the group is on GPUs and the view does not offload.
    /// What this rank holds, if anything: the whole tensor in the full view, its slice of a flat
    /// buffer in the local view unless it is a replica, and else its chunk of dimension 0.
    std::optional<Box> box;
    /// The elements of `box`. Tied names share them.
    std::shared_ptr<void> data;

    /// The elements of `box`, for as long as `data` is held.
    /// @throws UsageError unless `T` has the tensor's dtype.
    template <Element T>
    [[nodiscard]] TensorView<T> view() const {
      if (dtype_of<T> != dtype)
        throw UsageError("this tensor holds ", dtype, ". Ask for that type.");
      return {static_cast<T*>(data.get()), box ? box->sizes : Shape{0}};
    }
  };

  /// The tensors by name. A tied one is there under each of its names.
  std::map<std::string, Tensor> tensors;
  Values values;  ///< The small values, which are the same on every rank.
};

/// Collective. Copies a state, in its views, and returns when the copy is ready. Under
/// `rank0_only`, other ranks get no entry for those tensors.
[[nodiscard]] StateDict state_dict(AnyGroup const& group, State const& state);

/// Collective. `load` from memory. The names and values are rank 0's, so others may hold nothing.
LoadReport load_state_dict(AnyGroup const& group, StateDict const& dict, State const& state,
                           LoadOptions const& options = {});

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/state_dict.ipp>
#endif
