#pragma once

#include <shardlib/checkpoint/format/row_formats.hpp>
#include <shardlib/checkpoint/origin.hpp>

#include <optional>
#include <span>
#include <string>
#include <vector>

/// @file
/// The entries of a listing.

namespace shardlib {

/// One tensor of a state, with this rank's pieces of it.
struct ListedTensor {
  std::vector<std::string> names;  ///< The name that it is stored under, then its aliases.
  Shape shape;                     ///< The shape of the whole tensor, as it is stored.
  DType dtype;                     ///< The dtype of its pieces in memory.
  DType stored_dtype = dtype;      ///< The dtype that it is saved in.
  /// What this rank holds of it. None is empty, and they may have any strides.
  std::vector<Piece> pieces{};
  ViewChoice view{};         ///< Whether it is saved as shards or whole.
  bool per_rank = false;     ///< Row r is the private state of rank r.
  bool is_flat = false;      ///< It is a flat buffer of the local view.
  bool keeps_dtype = false;  ///< `cast_to` passes it over, because rounding would change the run.
  Origin origin{};           ///< The sources that it came from.
  /// If set, it is stored with one scale for each tile of this shape.
  std::optional<Shape> scaled_tile{};
  /// If set, it is exported with its rows quantised so.
  std::optional<RowFormat> row_format{};

  /// The first of its names.
  [[nodiscard]] std::string const& name() const { return names.front(); }
  /// Its present names and shape, as a `Selector` takes them.
  [[nodiscard]] TensorInfo info() const {
    return {name(), shape, {names.begin() + 1, names.end()}};
  }

  /// A range of one dimension as a tensor of its own, over the same memory. Unlike the rules of a
  /// `Listing`, it leaves the tensor's moments and averages as they are.
  /// @throws ShapeError unless the tensor has that range.
  [[nodiscard]] ListedTensor slice(int dim, Range range, std::string new_name) const;
};

/// One small value of a state.
struct ListedValue : HeldValue {
  Origin origin{};  ///< The source that it came from.
};

namespace detail {

/// The entry of a tensor that no view has edited. Its origin has one part, with no source yet.
ListedTensor listed(HeldTensor tensor);

/// What a save, an export or a state dict reads of a tensor. Where the stored tensor is larger than
/// the held one, rank 0 also has zeros on the host, with strides of zero.
HeldTensor to_read(ListedTensor const& tensor, int rank);

/// Whether it is a count that rules treat as having its owner's shape.
inline bool stands_for_owner(ListedTensor const& tensor) {
  return tensor.origin.is_count && tensor.origin.pattern;
}

/// The shape that a rule sees.
Shape const& mapped_shape(ListedTensor const& tensor);

// Every mapping is made of the next three edits. None of them checks its arguments.

/// Makes `range` the whole of a dimension. It may reach past either end, which leaves gaps.
void reframe(ListedTensor& tensor, int dim, Range range);

/// Dimension i becomes what dimension `axes[i]` was, or a new one of size 1 if that is -1.
/// @pre The dimensions that are left out have size 1.
void permute(ListedTensor& tensor, std::span<int const> axes);

/// Fills some of a tensor's gaps with another of the same shape. Counts become replicas.
void overlay(ListedTensor& tensor, ListedTensor const& other);

/// 0, 1 and so on, for each dimension.
std::vector<int> axes_of(Shape const& shape);

/// Throws unless the elements of a tensor can be rearranged. `refusal` begins the message.
void require_mappable(ListedTensor const& tensor, std::string_view refusal);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/listed_tensor.ipp>
#endif
