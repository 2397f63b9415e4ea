#pragma once

#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/core/box_geometry.hpp>
#include <shardlib/tensor/mover.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace shardlib::detail {

SHARDLIB_BODY bool is_guarded(ListedTensor const& tensor) {
  return std::ranges::all_of(tensor.origin.parts, [](Origin::Part const& part) {
    return part.status && part.status->is_guarded;
  });
}

/// Where a mapping has put each element, or nothing if the tensor is as it is held.
inline std::string describe_mapping(Origin const& origin) {
  if (origin.identity.steps.empty()) return "";
  std::string text;
  for (Origin::Part const& part : origin.parts) {
    text += concat(", with ", part.box, " of ", quote(part.name), " put at ", part.place.offsets,
                   " by the dimensions [", join(part.axes), ']');
  }
  for (auto const& padding : origin.padding) {
    for (Origin::Part const& part : padding->parts) text += concat(", less ", part.box);
  }
  return text;
}

/// What ranks must agree on, with a line for each entry.
inline std::string describe_entries(Listing const& listing) {
  std::set<std::string_view> seen;
  auto const claim = [&](std::string const& name) {
    if (seen.insert(name).second) return;
    throw UsageError("two entries are called ", quote(name), ". Tell them apart with `prefixed`.");
  };
  constexpr std::array views{"", " in the local view", " in the full view"};
  std::string text;
  for (ListedTensor const& tensor : listing.tensors) {
    std::ranges::for_each(tensor.names, claim);
    text +=
        concat(quote(join(tensor.names, " = ")), ' ', tensor.dtype, ' ', tensor.shape,
               describe_mapping(tensor.origin),
               tensor.stored_dtype == tensor.dtype ? "" : concat(" as ", tensor.stored_dtype),
               tensor.scaled_tile ? concat(" scaled by tiles of ", *tensor.scaled_tile) : "",
               tensor.row_format ? concat(" in rows of ", to_string(*tensor.row_format)) : "",
               views.at(static_cast<std::size_t>(tensor.view.kind)),
               tensor.view.rank0_only ? " on rank 0" : "", tensor.per_rank ? " per rank\n" : "\n");
  }
  for (ListedValue const& value : listing.values) {
    claim(value.name);
    if (!value.is_first_ranks) text += concat("the value ", quote(value.name), '\n');
  }
  return text;
}

SHARDLIB_BODY Listing agreed_listing(std::string_view what, AnyGroup const& group,
                                     State const& state, bool allows_flat_form) {
  Listing listing;
  std::string description;
  group.host().together(what, [&] {
    listing = state.list({group, {}, allows_flat_form});
    description = describe_entries(listing);
  });
  group.host().agree(what, description);
  return listing;
}

SHARDLIB_BODY bool has_flat_form(Values const& values) {
  return std::ranges::any_of(values, [](auto const& value) {
    return value.first.find("flat_layout") != std::string::npos;
  });
}

SHARDLIB_BODY void require_between_steps(AnyGroup const& group, Listing const& listing,
                                         std::string_view verb) {
  group.host().together("the check for pending gradients", [&] {
    if (std::ranges::none_of(listing.sources(), &SourceRef::has_pending_gradients)) return;
    throw UsageError("cannot ", verb,
                     " between a backward pass and its step: the gradients so far ",
                     "are not in a checkpoint. Call `step` or `discard` first.");
  });
}

SHARDLIB_BODY std::vector<Origin::Padding const*> padding_of(
    std::span<ListedTensor const* const> written) {
  std::vector<Origin::Padding const*> all;
  std::set<Origin::Padding const*> seen;
  for (ListedTensor const* const tensor : written) {
    for (auto const& padding : tensor->origin.padding) {
      if (seen.insert(padding.get()).second) all.push_back(padding.get());
    }
  }
  return all;
}

/// The elements of some boxes that are not in `taken`.
inline std::vector<Box> without(std::span<Box const> boxes, Box const& taken) {
  std::vector<Box> left;
  for (Box box : boxes) {
    Box const common = intersection(box, taken);
    if (common.numel() == 0) left.push_back(box);
    for (int dim = 0; common.numel() > 0 && dim < box.sizes.ndim(); ++dim) {
      Range const all = extent_of(box, dim);
      Range const gone = extent_of(common, dim);
      for (Range const side : {Range{all.begin, gone.begin}, Range{gone.end, all.end}}) {
        box.offsets[dim] = side.begin;
        box.sizes[dim] = side.size();
        if (!side.empty()) left.push_back(box);
      }
      box.offsets[dim] = gone.begin;
      box.sizes[dim] = gone.size();
    }
  }
  return left;
}

/// Throws if a state shows, or a write changes, only part of a set that means nothing apart.
inline void require_whole_sets(Listing const& listing, HeldSource const& held) {
  if (held.status->inseparable.empty()) return;
  std::vector<TensorInfo const*> shown;
  for (ListedTensor const& tensor : listing.tensors) {
    for (Origin::Part const& part : tensor.origin.parts) shown.push_back(part.tensor);
  }
  auto const require = [](auto const& set, auto const& begun, auto const& whole) {
    auto const is_in = [](auto const& list) {
      return [&list](TensorInfo const* tensor) { return std::ranges::count(list, tensor) > 0; };
    };
    auto const taken = std::ranges::find_if(set, is_in(begun));
    auto const left = std::ranges::find_if_not(set, is_in(whole));
    if (taken == set.end() || left == set.end()) return;
    throw UsageError(quote((*taken)->name), " belongs to a table with open ids, and means nothing ",
                     "without all of ", quote((*left)->name), ". Take both, or neither.");
  };
  for (std::vector<TensorInfo const*> const& set : held.status->inseparable) {
    require(set, shown, shown);
    require(set, held.touched, held.filled);
  }
}

SHARDLIB_BODY std::vector<HeldSource> held_sources(Listing const& listing,
                                                   std::span<ListedTensor const* const> written) {
  std::map<SourceStatus const*, std::map<TensorInfo const*, std::vector<Box>>> unwritten;
  auto const write = [&](Origin::Part const& part) {
    if (!part.source) return;
    auto const [left, is_new] = unwritten[part.status.get()].try_emplace(part.tensor);
    if (is_new && part.tensor->shape.numel() > 0) left->second = {Box::whole(part.tensor->shape)};
    left->second = without(left->second, part.box);
  };
  for (ListedTensor const* const tensor : written)
    std::ranges::for_each(tensor->origin.parts, write);
  for (Origin::Padding const* const padding : padding_of(written))
    std::ranges::for_each(padding->parts, write);

  std::vector<HeldSource> sources;
  for (Origin::Part const* const part : part_of_each_source(listing)) {
    if (!part->source) continue;
    HeldSource& held = sources.emplace_back(HeldSource{*part->source, part->status});
    for (auto const& [tensor, left] : unwritten[part->status.get()]) {
      held.touched.push_back(tensor);
      if (left.empty()) held.filled.push_back(tensor);
    }
    held.is_filled = held.filled.size() == part->tensors_in_source;
    require_whole_sets(listing, held);
  }
  return sources;
}

SHARDLIB_BODY void begin_access(AnyGroup const& group, Listing const& listing) {
  begin_access(held_sources(listing), group.stream());
  group.synchronize();
}

SHARDLIB_BODY void writing(AnyGroup const& group, Listing const& listing,
                           std::span<ListedTensor const* const> written, Callback<void()> write) {
  auto const write_and_zero = [&] {
    write();
    Copier copier{group, default_staging_bytes};
    for (Origin::Padding const* const padding : padding_of(written)) {
      for (Piece const& piece : padding->pieces)
        copier.copy(piece, zeros_in(piece.box, piece.dtype), group.stream());
    }
    group.synchronize();
  };
  overwrite(
      held_sources(listing, written), group.stream(), "load", [&] { group.synchronize(); },
      write_and_zero);
}

}  // namespace shardlib::detail
