#pragma once

#include <shardlib/checkpoint/listed_tensor.hpp>
#include <shardlib/checkpoint/options.hpp>

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

/// @file
/// What a state holds, as plain data that a view can edit.

namespace shardlib {

/// One of the tensors that `Listing::split` makes: `"name"`, or `{"name", size}`.
struct SplitPart {
  /// @{
  /// The parts that have no size share what the others leave, equally.
  SplitPart(char const* new_name) : name{new_name} {}
  SplitPart(std::string new_name, std::optional<Index> extent = {})
      : name{std::move(new_name)}, size{extent} {}
  /// @}

  std::string name;           ///< It may use the captures of the tensor's pattern.
  std::optional<Index> size;  ///< Its extent along the dimension that is split.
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

  /// @name Rules
  /// Each takes a step from the tensors as they are held to the tensors as they are stored, and
  /// copies no value. Their moments, averages and counts of updates follow them.
  ///
  /// A name is a pattern, in which `{capture}` and `*` match any text. New names may use the
  /// captures. A rule that matches nothing or does not fit throws a UsageError or a ShapeError, and
  /// leaves the listing as it was.
  /// @{

  /// Stores tensors under other names.
  void rename(std::string const& name, std::string const& new_name);
  /// Stores a tensor as several, which follow each other along `dim`.
  void split(std::string const& name, int dim, std::vector<SplitPart> const& parts);
  /// Stores several tensors as one, in this order along `dim`.
  void join(std::vector<std::string> const& parts, int dim, std::string const& name);
  /// Stores each slice along `dim` as a tensor without that dimension. `parts` has one capture
  /// more than `name`, for the slice's number.
  void unstack(std::string const& name, int dim, std::string const& parts);
  /// Stores tensors that are numbered from 0 as one, with a new dimension `dim`. `parts` has one
  /// capture more than `name`, which matches the numbers.
  void stack(std::string const& parts, int dim, std::string const& name);
  /// Stores a tensor with two dimensions swapped.
  void transpose(std::string const& name, int dim, int other_dim);
  /// Stores only the first `size` positions of `dim`. A load zeroes the rest.
  void trim(std::string const& name, int dim, Index size);
  /// Stores a tensor with zeros after it, up to `size` along `dim`. A load passes them over.
  void pad(std::string const& name, int dim, Index size);
  /// @}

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

/// An entry for each tensor of these shards, with no source yet.
std::vector<ListedTensor> tensors_of(std::span<Shard const> shards);

Listing list_source(SourceRef const& source, ViewRequest const& request);

/// A part of each source of a listing, in an order that is the same on every rank.
std::vector<Origin::Part const*> part_of_each_source(Listing const& listing);

/// Refuses the edits of a view that would lose a guard or misread a piece's memory.
void check_edits(Listing& listing);

}  // namespace detail
}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/listing.ipp>
#endif
