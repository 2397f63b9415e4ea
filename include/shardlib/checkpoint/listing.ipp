#pragma once

#include <shardlib/checkpoint/listing.hpp>
#include <shardlib/core/box_geometry.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/tensor/cast.hpp>

#include <algorithm>
#include <iterator>
#include <map>
#include <set>

namespace shardlib {
namespace detail {

/// Returns an entry's new name, and brings its origin up to date.
inline std::optional<std::string> follow(Origin& origin, std::string const& name,
                                         Rename const& rename) {
  auto const rename_all = [&](std::vector<std::string> const& names) {
    std::vector<std::string> others;
    for (std::string const& each : names) {
      if (auto other = rename(each)) others.push_back(std::move(*other));
    }
    return others;
  };
  origin.plain_names = rename_all(origin.plain_names);
  std::optional<std::string> plain = rename(name);
  if (!plain || !origin.pattern) return plain;
  Origin::Pattern& pattern = *origin.pattern;
  if (*plain != name && plain->ends_with(name)) {
    pattern.before.insert(0, *plain, 0, plain->size() - name.size());
    return plain;
  }
  std::vector<std::string> const owners = rename_all(pattern.owner_names);
  if (owners.empty() && *plain == name) return plain;
  if (owners.empty() || (*plain != name && *plain != pattern.with(owners.front()))) {
    origin.pattern.reset();
    return plain;
  }
  pattern.owner_names = owners;
  origin.plain_names.push_back(*plain);
  return pattern.with(owners.front());
}

SHARDLIB_BODY std::vector<ListedTensor> tensors_of(std::span<Shard const> shards) {
  std::vector<ListedTensor> tensors;
  std::map<std::string_view, std::size_t> positions;
  for (Shard const& shard : shards) {
    TensorInfo const& info = *shard.tensor;
    auto const [position, is_new] = positions.emplace(info.name, tensors.size());
    if (is_new) {
      tensors.push_back({info.aliases, info.shape, shard.dtype});
      tensors.back().names.insert(tensors.back().names.begin(), info.name);
      tensors.back().origin = {.tensor = &info, .part = {0, info.shape.numel()}};
    }
    ListedTensor& tensor = tensors[position->second];
    if (tensor.shape != info.shape || tensor.dtype != shard.dtype) {
      throw UsageError("two tensors are called ", quote(info.name), ". Give each its own name.");
    }
    tensor.keeps_dtype |= shard.keeps_dtype;
    for (Piece const& piece : pieces_of({&shard, 1})) tensor.pieces.push_back(piece);
  }
  return tensors;
}

SHARDLIB_BODY HeldTensor to_read(ListedTensor const& tensor, int /*rank*/) {
  return {tensor.name(), tensor.shape, tensor.dtype, tensor.pieces, tensor.info().aliases};
}

/// The local view of a model: its flat buffers, and a value that fails to load under another
/// wrapping.
inline Listing list_flat_form(SourceRef const& source) {
  std::string const layout = concat(hash_text(source.flat_layout()));
  auto const check = [layout](std::string const& saved) -> std::function<void()> {
    if (saved == layout) return [] {};
    throw FileError("shows that the local view was saved with another model or wrapping. Load it ",
                    "with that one, and save a ShardedView, which loads with any.");
  };
  Listing listing{tensors_of(source.flat_shards()),
                  {{{"flat_layout", [layout] { return layout; }, check}}}};
  // What is among the ordinary shards too, such as a model's buffer, is not flat.
  std::set<std::string_view> ordinary;
  for (Shard const& shard : source.shards()) ordinary.insert(shard.tensor->name);
  for (ListedTensor& tensor : listing.tensors)
    tensor.is_flat = tensor.shape.ndim() == 1 && !ordinary.contains(tensor.name());
  return listing;
}

SHARDLIB_BODY Listing list_source(SourceRef const& source, ViewRequest const& request) {
  if (source.memory() == Memory::device && request.group.memory() != Memory::device)
    throw UsageError("state that is on a GPU needs a group of GPUs. Pass the model's group.");
  ViewChoice const view = request.view.value_or(source.view());
  Listing listing =
      view.kind == ViewKind::local && request.allows_flat_form && source.has_flat_form()
          ? list_flat_form(source)
          : Listing{tensors_of(source.shards())};

  std::shared_ptr<SourceStatus> const status = source.status();
  auto const complete = [&](Origin& origin, std::string const& name) {
    origin.source = source;
    origin.status = status;
    origin.tensors_in_source = listing.tensors.size();
    auto const found = status->ownerships.find(name);
    if (found == status->ownerships.end()) return;
    auto const [owner, at] = found->second;
    Origin::Pattern pattern{name.substr(0, at), owner->aliases,
                            name.substr(at + owner->name.size())};
    pattern.owner_names.insert(pattern.owner_names.begin(), owner->name);
    origin.owner = owner;
    origin.pattern = std::move(pattern);
  };
  using Content = SourceStatus::Content;
  for (ListedTensor& tensor : listing.tensors) {
    complete(tensor.origin, tensor.name());
    tensor.view = view;
    tensor.keeps_dtype |=
        status->content == Content::optimizer_state ||
        (status->content == Content::copies_of_weights && tensor.origin.owner == nullptr);
  }
  if (!status->optional_values) return listing;
  for (HeldValue const& value : status->optional_values())
    complete(listing.values.emplace_back(ListedValue{value}).origin, value.name);
  return listing;
}

SHARDLIB_BODY void check_edits(Listing& listing) {
  auto const check_name = [](Origin& origin, std::string const& name) {
    if (!origin.pattern || name == origin.pattern->with(origin.pattern->owner_names.front()))
      return;
    origin.pattern.reset();
    origin.plain_names.clear();
  };
  for (ListedValue& value : listing.values) check_name(value.origin, value.name);
  for (ListedTensor& tensor : listing.tensors) {
    if (tensor.names.empty())
      throw UsageError("a view has left a tensor with no name. Name it, or erase it.");
    check_name(tensor.origin, tensor.name());
    if (!can_cast(tensor.dtype, tensor.stored_dtype)) {
      throw UsageError("a view would store ", quote(tensor.name()), ", which holds ", tensor.dtype,
                       ", as ", tensor.stored_dtype, ". ", casting_rule,
                       ": leave its dtype alone.");
    }
    for (Piece const& piece : tensor.pieces) {
      if (piece.dtype == tensor.dtype && piece.box.fits_in(tensor.shape)) continue;
      throw ShapeError("a view lists ", quote(tensor.name()), " as ", tensor.dtype, ' ',
                       tensor.shape, ", but it has the shard ", piece.dtype, ' ', piece.box,
                       ". Use `stored_dtype` to convert a tensor, and `rows` to cut one.");
    }
  }
}

}  // namespace detail

SHARDLIB_BODY ListedTensor ListedTensor::rows(Range range, std::string new_name) const {
  if (per_rank || shape.ndim() == 0 || range.begin < 0 || range.size() < 0 ||
      range.end > shape[0]) {
    throw ShapeError("cannot take the rows ", range, " of ", detail::quote(name()), " of shape ",
                     shape, ". Ask for rows that it has, and cut no tensor that is per rank.");
  }
  // The row-major elements of some rows, in a tensor or a box of these sizes.
  auto const elements_of = [](Range some, Shape sizes) {
    sizes[0] = 1;
    return Range{some.begin * sizes.numel(), some.end * sizes.numel()};
  };
  ListedTensor cut = *this;
  cut.names = {std::move(new_name)};
  cut.shape[0] = range.size();
  Range const elements = elements_of(range, shape);
  cut.origin.part = {origin.part.begin + elements.begin, origin.part.begin + elements.end};
  cut.pieces.clear();
  Box kept = Box::whole(cut.shape);
  kept.offsets[0] = range.begin;
  for (Piece const& piece : pieces) {
    Piece part = piece.within(kept);
    part.box.offsets[0] -= range.begin;
    if (part.box.numel() > 0) cut.pieces.push_back(part);
  }
  return cut;
}

SHARDLIB_BODY void Listing::add(Listing other) {
  std::ranges::move(other.tensors, std::back_inserter(tensors));
  std::ranges::move(other.values, std::back_inserter(values));
}

SHARDLIB_BODY void Listing::rename(Rename const& map) {
  for (ListedTensor& tensor : tensors) {
    for (std::string const& name : std::exchange(tensor.names, {})) {
      if (auto other = detail::follow(tensor.origin, name, map))
        tensor.names.push_back(std::move(*other));
    }
  }
  std::erase_if(tensors, [](ListedTensor const& tensor) { return tensor.names.empty(); });
  for (ListedValue& value : std::exchange(values, {})) {
    auto other = detail::follow(value.origin, value.name, map);
    if (!other) continue;
    value.name = std::move(*other);
    values.push_back(std::move(value));
  }
}

SHARDLIB_BODY std::vector<SourceRef> Listing::sources() const {
  std::vector<SourceRef> all;
  // The address alone is not enough, because a source shares it with its first member.
  std::set<std::pair<void const*, SourceStatus const*>> seen;
  auto const note = [&](Origin const& origin) {
    if (origin.source && seen.emplace(origin.source->address(), origin.status.get()).second)
      all.push_back(*origin.source);
  };
  for (ListedTensor const& tensor : tensors) note(tensor.origin);
  for (ListedValue const& value : values) {
    if (!value.is_first_ranks) note(value.origin);  // every rank must find the same sources
  }
  return all;
}

}  // namespace shardlib
