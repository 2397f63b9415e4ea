#pragma once

#include <shardlib/checkpoint/format/cast.hpp>
#include <shardlib/checkpoint/steps/listing.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace shardlib::detail {

SHARDLIB_BODY std::optional<std::string> NamePattern::owner_in(std::string_view name) const {
  if (name.size() <= before.size() + after.size() || !name.starts_with(before) ||
      !name.ends_with(after))
    return std::nullopt;
  return std::string{name.substr(before.size(), name.size() - before.size() - after.size())};
}

SHARDLIB_BODY std::optional<std::string> Origin::follow(std::string const& name,
                                                        Rename const& rename) {
  auto const rename_all = [&](std::vector<std::string> const& names) {
    std::vector<std::string> others;
    for (std::string const& each : names) {
      if (auto other = rename(each)) others.push_back(std::move(*other));
    }
    return others;
  };
  plain_names = rename_all(plain_names);
  std::optional<std::string> plain = rename(name);
  if (!plain || !pattern) return plain;
  if (*plain != name && plain->ends_with(name)) {
    pattern->before.insert(0, *plain, 0, plain->size() - name.size());
    return plain;
  }
  std::vector<std::string> const owners = rename_all(pattern->owner_names);
  if (owners.empty() && *plain == name) return plain;
  if (owners.empty() || (*plain != name && *plain != pattern->with(owners.front()))) {
    pattern.reset();
    return plain;
  }
  pattern->owner_names = owners;
  plain_names.push_back(*plain);
  return pattern->with(owners.front());
}

SHARDLIB_BODY std::string to_string(HeldTensor const& tensor) {
  constexpr std::array views{"", " in the local view", " in the full view"};
  return concat(quote(join(tensor.names, " = ")), ' ', tensor.dtype, ' ', tensor.shape,
                tensor.stored_dtype == tensor.dtype ? "" : concat(" as ", tensor.stored_dtype),
                views.at(static_cast<std::size_t>(tensor.view.kind)),
                tensor.view.rank0_only ? " on rank 0" : "", tensor.per_rank ? " per rank" : "");
}

SHARDLIB_BODY std::vector<SourceRef> Listing::sources() const {
  std::vector<SourceRef> all;
  for (HeldTensor const& tensor : tensors) {
    auto const& source = tensor.origin.source;
    if (source && std::ranges::count(all, source->address(), &SourceRef::address) == 0)
      all.push_back(*source);
  }
  return all;
}

SHARDLIB_BODY std::string Listing::description() const {
  std::set<std::string_view> seen;
  auto const claim = [&](std::string const& name) {
    if (seen.insert(name).second) return;
    throw UsageError("two entries are called ", quote(name), ". Tell them apart with `prefixed`.");
  };
  std::string text;
  for (HeldTensor const& tensor : tensors) {
    std::ranges::for_each(tensor.names, claim);
    text += concat(tensor, '\n');
  }
  for (ListedValue const& value : values) {
    claim(value.name);
    if (!value.is_first_ranks) text += concat("the value ", quote(value.name), '\n');
  }
  return text;
}

SHARDLIB_BODY std::vector<HeldTensor> held_tensors(std::span<Shard const> shards) {
  std::vector<HeldTensor> tensors;
  std::map<std::string_view, std::size_t> positions;
  for (Shard const& shard : shards) {
    TensorInfo const& info = *shard.tensor;
    auto const [position, is_new] = positions.emplace(info.name, tensors.size());
    if (is_new) {
      tensors.push_back({info.aliases, info.shape, shard.dtype});
      tensors.back().names.insert(tensors.back().names.begin(), info.name);
      tensors.back().info = &info;
    }
    HeldTensor& tensor = tensors[position->second];
    if (tensor.shape != info.shape || tensor.dtype != shard.dtype) {
      throw UsageError("two tensors are called ", quote(info.name), ". Give each its own name.");
    }
    if (!shard.part.empty()) tensor.shards.push_back(shard);
  }
  return tensors;
}

SHARDLIB_BODY void annotate(Listing& listing, std::shared_ptr<SourceStatus> const& status) {
  auto const origin_of = [&](std::string const& name) {
    Origin origin{status};
    auto const found = status->ownerships.find(name);
    if (found == status->ownerships.end()) return origin;
    auto const [owner, at] = found->second;
    origin.owner = owner;
    origin.pattern = {name.substr(0, at), owner->aliases, name.substr(at + owner->name.size())};
    origin.pattern->owner_names.insert(origin.pattern->owner_names.begin(), owner->name);
    return origin;
  };
  using Content = SourceStatus::Content;
  for (HeldTensor& tensor : listing.tensors) {
    tensor.origin = origin_of(tensor.name());
    tensor.tensors_in_source = listing.tensors.size();
    tensor.compares_replicas = !status->keeps_replicas_equal;
    tensor.is_exact =
        status->content == Content::optimizer_state ||
        (status->content == Content::copies_of_weights && tensor.origin.owner == nullptr);
  }
  if (!status->optional_values) return;
  for (HeldValue const& value : status->optional_values())
    listing.values.push_back({value, origin_of(value.name)});
}

}  // namespace shardlib::detail
