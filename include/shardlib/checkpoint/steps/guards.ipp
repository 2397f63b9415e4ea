#pragma once

#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/core/scope.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace shardlib::detail {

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
    Range const part = tensor.origin.part;
    text +=
        concat(quote(join(tensor.names, " = ")), ' ', tensor.dtype, ' ', tensor.shape,
               part.begin == 0 ? "" : concat(" from element ", part.begin),
               tensor.stored_dtype == tensor.dtype ? "" : concat(" as ", tensor.stored_dtype),
               tensor.scaled_tile ? concat(" scaled by tiles of ", *tensor.scaled_tile) : "",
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

SHARDLIB_BODY void begin_access(AnyGroup const& group, Listing const& listing) {
  for (SourceRef const& source : listing.sources()) {
    // A load always ends its write, so the source need not watch for one that is forgotten.
    auto const status = source.status();
    auto const access = std::exchange(status->access, SourceStatus::Access::open);
    Scope const restore{[&] { status->access = access; }};
    source.begin_access(group.stream());
  }
  group.synchronize();
}

/// A tensor is sound again once all of it is written, perhaps as several entries of a view. So is a
/// source whose tensors all are, even if it was spoiled in its other form, flat or not.
inline void mark_as_loaded(std::span<ListedTensor const* const> written) {
  std::multimap<Index, ListedTensor const*> by_start;
  for (ListedTensor const* const tensor : written) {
    if (tensor->origin.status) by_start.emplace(tensor->origin.part.begin, tensor);
  }
  std::map<TensorInfo const*, Index> ends;
  std::map<SourceStatus*, std::set<TensorInfo const*>> whole;
  for (auto const& [start, tensor] : by_start) {
    Origin const& origin = tensor->origin;
    SourceStatus& status = *origin.status;
    status.was_loaded = true;
    Index& end = ends[origin.tensor];
    if (start <= end) end = std::max(end, start + tensor->shape.numel());
    if (end < origin.tensor->shape.numel()) continue;
    status.spoiled.erase(origin.tensor);
    whole[&status].insert(origin.tensor);
    if (whole[&status].size() == origin.tensors_in_source) status.spoiled.clear();
  }
}

SHARDLIB_BODY void writing(AnyGroup const& group, Listing const& listing,
                           std::span<ListedTensor const* const> written, Callback<void()> write) {
  std::vector<std::shared_ptr<SourceStatus>> statuses;
  for (ListedTensor const* const tensor : written) {
    auto const& status = tensor->origin.status;
    if (!status || std::find(statuses.rbegin(), statuses.rend(), status) != statuses.rend())
      continue;
    status->require_own_weights("load");
    statuses.push_back(status);
  }
  std::vector<SourceRef> const sources = listing.sources();
  auto const end_write = [&] {
    for (SourceRef const& source : sources) source.end_write(group.stream());
  };
  auto const mark = [&](bool is_being_loaded) {
    for (SourceRef const& source : sources) source.status()->is_being_loaded = is_being_loaded;
  };
  {
    mark(true);
    Scope const loading{[&] { mark(false); }};
    begin_access(group, listing);
    try {
      write();
    } catch (...) {
      for (ListedTensor const* const tensor : written) {
        if (is_guarded(*tensor)) tensor->origin.status->spoiled.insert(tensor->origin.tensor);
      }
      ignoring_errors(end_write);
      throw;
    }
    end_write();
  }
  mark_as_loaded(written);
  for (auto const& status : statuses) {
    for (std::size_t i = 0; status->spoiled.empty() && i < status->followers.size(); ++i)
      status->followers[i].after_load(group.stream());
  }
}

}  // namespace shardlib::detail
