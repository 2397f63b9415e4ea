#pragma once

#include <shardlib/checkpoint/listing.hpp>
#include <shardlib/checkpoint/mapping/rule.hpp>
#include <shardlib/core/hash.hpp>
#include <shardlib/tensor/cast.hpp>
#include <shardlib/tensor/holdings.hpp>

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
    for (std::string* const start : {&pattern.before, &pattern.prefix})
      start->insert(0, *plain, 0, plain->size() - name.size());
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
  std::map<std::string_view, Shard const*> firsts;
  for (Shard const& shard : shards) firsts.emplace(shard.tensor->name, &shard);
  std::vector<ListedTensor> tensors;
  for (HeldTensor& held : held_tensors_of(shards)) {
    Shard const& first = *firsts.at(held.name);
    ListedTensor& tensor = tensors.emplace_back(listed(std::move(held)));
    tensor.keeps_dtype = first.keeps_dtype;
    tensor.origin.identity.tensor = tensor.origin.parts.front().tensor = first.tensor;
  }
  return tensors;
}

/// The local view of a model: its flat buffers, and a value that fails to load under another
/// wrapping or other model axes.
inline Listing list_flat_form(SourceRef const& source) {
  std::string const layout = concat(hash_text(source.flat_layout()));
  auto const check = [layout](std::string const& saved) -> std::function<void()> {
    if (saved == layout) return [] {};
    throw FileError("shows that the local view was saved with another model or wrapping, or ",
                    "with other model axes in its mesh. Load it with those, and save a ",
                    "ShardedView, which loads with any.");
  };
  Listing listing{tensors_of(source.flat_shards()),
                  {{{"flat_layout", [layout] { return layout; }, check}}}};
  // What is among the ordinary shards too, such as a model's buffer, is not flat.
  std::set<std::string_view> ordinary;
  for (Shard const& shard : source.shards()) ordinary.insert(shard.tensor->name);
  for (ListedTensor& tensor : listing.tensors) tensor.is_flat = !ordinary.contains(tensor.name());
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
  auto const complete = [&](Origin& origin, std::string const& name, bool is_floats) {
    origin.parts.resize(1);
    Origin::Part& part = origin.parts.front();
    part.source = source;
    part.status = status;
    part.tensors_in_source = listing.tensors.size();
    auto const found = status->ownerships.find(name);
    if (found == status->ownerships.end()) return;
    auto const [owner, at] = found->second;
    Origin::Pattern pattern{name.substr(0, at),
                            owner->aliases,
                            name.substr(at + owner->name.size()),
                            {owner},
                            owner->shape};
    pattern.owner_names.insert(pattern.owner_names.begin(), owner->name);
    part.owner = owner;
    // The moment of a scalar is a scalar too, but it is stacked as its owner is.
    origin.is_count = part.box.sizes.ndim() == 0 && (owner->shape.ndim() > 0 || !is_floats);
    origin.pattern = std::move(pattern);
  };
  using Content = SourceStatus::Content;
  for (ListedTensor& tensor : listing.tensors) {
    complete(tensor.origin, tensor.name(), is_floating(tensor.dtype));
    tensor.view = view;
    tensor.keeps_dtype |= status->content == Content::optimizer_state ||
                          (status->content == Content::copies_of_weights && !tensor.origin.pattern);
  }
  if (!status->optional_values) return listing;
  for (HeldValue const& value : status->optional_values())
    complete(listing.values.emplace_back(ListedValue{value}).origin, value.name, false);
  return listing;
}

SHARDLIB_BODY std::vector<Origin::Part const*> part_of_each_source(Listing const& listing) {
  std::vector<Origin::Part const*> all;
  // The address alone is not enough, because a source shares it with its first member.
  std::set<std::pair<void const*, SourceStatus const*>> seen;
  auto const note = [&](std::vector<Origin::Part> const& parts) {
    for (Origin::Part const& part : parts) {
      if (part.source && seen.emplace(part.source->address(), part.status.get()).second)
        all.push_back(&part);
    }
  };
  for (ListedTensor const& tensor : listing.tensors) {
    note(tensor.origin.parts);
    for (auto const& padding : tensor.origin.padding) note(padding->parts);
  }
  for (ListedValue const& value : listing.values) {
    if (!value.is_first_ranks) note(value.origin.parts);  // every rank must find the same sources
  }
  return all;
}

/// Pieces come in the order of the parts whose memory they lie in.
inline bool has_own_pieces(ListedTensor const& tensor) {
  std::span<Origin::Part const> parts = tensor.origin.parts;
  return std::ranges::all_of(tensor.pieces, [&](Piece const& piece) {
    auto const address = reinterpret_cast<std::uintptr_t>(piece.data);
    while (!parts.empty() && (address < parts[0].memory.first || address >= parts[0].memory.second))
      parts = parts.subspan(1);
    return !parts.empty();
  });
}

SHARDLIB_BODY void check_edits(Listing& listing) {
  for (ListedValue& value : listing.values) settle_name(value.origin, value.name);
  for (ListedTensor& tensor : listing.tensors) {
    if (tensor.names.empty())
      throw UsageError("a view has left a tensor with no name. Name it, or erase it.");
    settle_name(tensor.origin, tensor.name());
    if (!has_own_pieces(tensor)) {
      throw UsageError("a view has given ", quote(tensor.name()), " the pieces of another ",
                       "tensor. Copy the listed tensor that has them, or use `join`.");
    }
    if (!can_cast(tensor.dtype, tensor.stored_dtype)) {
      throw UsageError("a view would store ", quote(tensor.name()), ", which holds ", tensor.dtype,
                       ", as ", tensor.stored_dtype, ". ", casting_rule,
                       ": leave its dtype alone.");
    }
    for (Piece const& piece : tensor.pieces) {
      if (piece.dtype == tensor.dtype && piece.box.fits_in(tensor.shape)) continue;
      throw ShapeError("a view lists ", quote(tensor.name()), " as ", tensor.dtype, ' ',
                       tensor.shape, ", but it has the piece ", piece.dtype, ' ', piece.box,
                       ". Use `stored_dtype` to convert a tensor, and `slice` to cut one.");
    }
  }
}

/// Where each part of a split lies along a dimension.
inline std::vector<Range> ranges_of(std::span<SplitPart const> parts, Index extent,
                                    std::string_view refusal) {
  Index left = extent;
  Index sharing = 0;
  for (SplitPart const& part : parts) {
    sharing += part.size ? 0 : 1;
    Index const size = part.size.value_or(0);
    left = size < 0 || size > left ? -1 : left - size;
  }
  if (left < 0 || (sharing == 0 ? left : left % sharing) != 0) {
    std::vector<std::string> sizes;
    for (SplitPart const& part : parts) sizes.push_back(part.size ? concat(*part.size) : "a share");
    throw ShapeError(refusal, "the sizes of the parts, [", join(sizes), "], do not add up to ",
                     extent, ". Give each part its size.");
  }
  std::vector<Range> ranges;
  for (Index end = 0; SplitPart const& part : parts) {
    Index const begin = std::exchange(end, end + (part.size ? *part.size : left / sharing));
    ranges.push_back({begin, end});
  }
  return ranges;
}

}  // namespace detail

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

SHARDLIB_BODY void Listing::rename(std::string const& name, std::string const& new_name) {
  detail::MappingRule{tensors, values, "rename", {&name, 1}}.rename(detail::NamePattern{new_name});
}

SHARDLIB_BODY void Listing::split(std::string const& name, int dim,
                                  std::vector<SplitPart> const& parts) {
  using Rule = detail::MappingRule;
  std::vector<detail::NamePattern> names;
  for (SplitPart const& part : parts) names.emplace_back(part.name);
  Rule{tensors, values, "split", {&name, 1}}.cut(dim, [&](Rule::Entry const& entry) {
    std::vector<Rule::Cut> cuts;
    for (Range const range : detail::ranges_of(parts, entry.extent(dim), entry.refusal))
      cuts.push_back({&names[cuts.size()], range});
    return cuts;
  });
}

SHARDLIB_BODY void Listing::join(std::vector<std::string> const& parts, int dim,
                                 std::string const& name) {
  detail::MappingRule{tensors, values, "join", parts}.gather(dim, detail::NamePattern{name});
}

SHARDLIB_BODY void Listing::unstack(std::string const& name, int dim, std::string const& parts) {
  using Rule = detail::MappingRule;
  detail::NamePattern const names{parts};
  std::string const number = names.number_beside(detail::NamePattern{name});
  Rule{tensors, values, "unstack", {&name, 1}}.cut(dim, [&](Rule::Entry const& entry) {
    std::vector<Rule::Cut> cuts;
    for (Index i = 0; i < entry.extent(dim); ++i) cuts.push_back({&names, {i, i + 1}, number});
    return cuts;
  });
}

SHARDLIB_BODY void Listing::stack(std::string const& parts, int dim, std::string const& name) {
  detail::NamePattern const whole{name};
  std::string const number = detail::NamePattern{parts}.number_beside(whole);
  detail::MappingRule{tensors, values, "stack", {&parts, 1}, number}.gather(dim, whole);
}

SHARDLIB_BODY void Listing::transpose(std::string const& name, int dim, int other_dim) {
  using Rule = detail::MappingRule;
  Rule{tensors, values, "transpose", {&name, 1}}.edit([&](Rule::Entry& entry) {
    for (int const each : {dim, other_dim}) static_cast<void>(entry.extent(each));
    if (dim == other_dim)
      throw UsageError(entry.refusal, "both dimensions are ", dim, ". Name two that differ.");
    std::vector<int> axes = detail::axes_of(detail::mapped_shape(entry.tensor));
    std::iter_swap(axes.begin() + dim, axes.begin() + other_dim);
    detail::permute(entry.tensor, axes);
  });
}

SHARDLIB_BODY void Listing::trim(std::string const& name, int dim, Index size) {
  using Rule = detail::MappingRule;
  Rule{tensors, values, "trim", {&name, 1}}.edit([&](Rule::Entry& entry) {
    Index const extent = entry.extent(dim);
    if (size < 0 || size > extent) {
      throw ShapeError(entry.refusal, "dimension ", dim, " does not have ", size,
                       " positions. Use `pad` where the stored tensor is the larger.");
    }
    if (!detail::stands_for_owner(entry.tensor)) {
      ListedTensor rest = entry.tensor;
      detail::reframe(rest, dim, {size, extent});
      entry.tensor.origin.padding.push_back(std::make_shared<Origin::Padding const>(
          Origin::Padding{std::move(rest.pieces), std::move(rest.origin.parts)}));
    }
    detail::reframe(entry.tensor, dim, {0, size});
  });
}

SHARDLIB_BODY void Listing::pad(std::string const& name, int dim, Index size) {
  using Rule = detail::MappingRule;
  Rule{tensors, values, "pad", {&name, 1}}.edit([&](Rule::Entry& entry) {
    Index const extent = entry.extent(dim);
    if (size < extent) {
      throw ShapeError(entry.refusal, "dimension ", dim, " is already longer than ", size,
                       ". Use `trim` where the held tensor is the larger.");
    }
    detail::reframe(entry.tensor, dim, {0, size});
    if (detail::stands_for_owner(entry.tensor)) return;
    Box added = Box::whole(entry.tensor.shape);
    added.offsets[dim] = extent;
    added.sizes[dim] = size - extent;
    if (added.numel() > 0) entry.tensor.origin.zeros.push_back(added);
  });
}

SHARDLIB_BODY std::vector<SourceRef> Listing::sources() const {
  std::vector<SourceRef> all;
  for (Origin::Part const* const part : detail::part_of_each_source(*this)) {
    if (part->source) all.push_back(*part->source);
  }
  return all;
}

}  // namespace shardlib
