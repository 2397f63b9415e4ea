#pragma once

#include <shardlib/checkpoint/options.hpp>
#include <shardlib/tensor/piece.hpp>
#include <shardlib/tensor/source_ref.hpp>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

/// @file
/// What a state holds, as plain data that a view can edit.

namespace shardlib {

/// Where an entry of a listing came from, whatever it is called now. A view copies this with the
/// entry and leaves it alone. That is how the source's guards reach through any view.
struct Origin {
  /// How an entry's name is made from its owner's, as in "adamw.updates.NAME" or "NAME.exp_avg".
  struct Pattern {
    std::string before;                    ///< The text before the owner's name.
    std::vector<std::string> owner_names;  ///< The owner's name, then its aliases.
    std::string after;                     ///< The text after the owner's name.

    /// The entry's name for one of its owner's.
    [[nodiscard]] std::string with(std::string_view name) const {
      return detail::concat(before, name, after);
    }
  };

  std::optional<SourceRef> source{};       ///< Empty for the caller's own value or array.
  std::shared_ptr<SourceStatus> status{};  ///< The source's status, or null without a source.
  std::size_t tensors_in_source = 0;       ///< How many tensors the source listed.
  TensorInfo const* tensor = nullptr;      ///< The source's tensor that the entry shows, if any.
  Range part{};                            ///< The row-major elements of it that are shown.
  /// The model's tensor that the entry belongs to, as a moment does, or else null.
  TensorInfo const* owner = nullptr;
  std::optional<Pattern> pattern{};  ///< Set while the entry's name follows its owner's.
  /// What renames called the entry before it followed its owner. It loads from these names too.
  std::vector<std::string> plain_names{};
};

/// One tensor of a state, with this rank's pieces of it.
struct ListedTensor {
  std::vector<std::string> names;  ///< The name that it is stored under, then its aliases.
  Shape shape;                     ///< The shape of the whole tensor.
  DType dtype;                     ///< The dtype of its pieces in memory.
  DType stored_dtype = dtype;      ///< The dtype that it is saved in.
  /// What this rank holds of it. None is empty, and they may have any strides.
  std::vector<Piece> pieces{};
  ViewChoice view{};         ///< Whether it is saved as shards or whole.
  bool per_rank = false;     ///< Row r is the private state of rank r.
  bool is_flat = false;      ///< It is a flat buffer of the local view.
  bool keeps_dtype = false;  ///< `cast_to` passes it over, because rounding would change the run.
  Origin origin{};           ///< The source that it came from.
  /// If set, it is stored with one scale for each tile of this shape.
  std::optional<Shape> scaled_tile{};

  /// The first of its names.
  [[nodiscard]] std::string const& name() const { return names.front(); }
  /// Its present names and shape, as a `Selector` takes them.
  [[nodiscard]] TensorInfo info() const {
    return {name(), shape, {names.begin() + 1, names.end()}};
  }
  /// The source's own description of it, or null if it has no source.
  [[nodiscard]] TensorInfo const* original() const { return origin.tensor; }

  /// A range of dimension 0 as a tensor of its own, over the same memory.
  /// @throws ShapeError unless the tensor has those rows.
  [[nodiscard]] ListedTensor rows(Range range, std::string new_name) const;
};

/// One small value of a state.
struct ListedValue : HeldValue {
  Origin origin{};  ///< The source that it came from.
};

/// All that a state holds, in an order that is the same on every rank.
struct Listing {
  std::vector<ListedTensor> tensors{};  ///< No two of them, or of the values, may share a name.
  std::vector<ListedValue> values{};    ///< They are stored as text.

  /// Appends the entries of another.
  void add(Listing other);

  /// Maps every name, and removes the entries that are left with none. What belongs to a tensor
  /// follows that tensor's name wherever `map` leaves its own as it is.
  void rename(Rename const& map);

  /// The sources of the entries, each once.
  [[nodiscard]] std::vector<SourceRef> sources() const;
};

/// What is asked of a state or a view. A view passes it on to the states that it shows.
struct ViewRequest {
  AnyGroup const& group;  ///< The group that saves or loads.
  /// The choice of the innermost view so far. Without one, each source's own applies.
  std::optional<ViewChoice> view{};
  /// Whether the local view may show a model as flat buffers, in place of its tensors.
  bool allows_flat_form = true;
};

namespace detail {

/// Groups shards by their tensors' names.
std::vector<ListedTensor> tensors_of(std::span<Shard const> shards);

/// What a save, an export or a state dict reads of a tensor. Where the stored tensor is larger than
/// the held one, some pieces are zeros on the host, with strides of zero.
HeldTensor to_read(ListedTensor const& tensor, int rank);

Listing list_source(SourceRef const& source, ViewRequest const& request);

/// Refuses the edits of a view that would lose a guard or reach past a shard's memory. An entry
/// that the view has named by hand stops following its owner.
void check_edits(Listing& listing);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/listing.ipp>
#endif
