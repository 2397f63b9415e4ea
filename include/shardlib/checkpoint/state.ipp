#pragma once

#include <shardlib/checkpoint/format/cast.hpp>
#include <shardlib/checkpoint/state.hpp>
#include <shardlib/core/scope.hpp>

#include <algorithm>
#include <set>

namespace shardlib {

namespace detail {

inline std::vector<HeldTensor> flat_tensors(std::span<Shard const> flat,
                                            std::span<Shard const> shards) {
  std::set<std::string_view> ordinary;
  for (Shard const& shard : shards) ordinary.insert(shard.tensor->name);
  std::vector<HeldTensor> tensors = held_tensors(flat);
  for (HeldTensor& tensor : tensors)
    tensor.is_flat = tensor.shape.ndim() == 1 && !ordinary.contains(tensor.name());
  return tensors;
}

}  // namespace detail

SHARDLIB_BODY State::State(SourceRef const& source) {
  detail::StatePart part{[source](AnyGroup const& /*group*/, ViewKind kind) {
    Listing listing{detail::held_tensors(source.shards())};
    if (kind == ViewKind::local && source.has_flat_form()) {
      std::string const layout = detail::concat(detail::hash_text(source.flat_layout()));
      auto const check = [layout](std::string const& saved) -> std::function<void()> {
        if (saved == layout) return [] {};
        throw FileError(
            "shows that the local view was saved with another model or wrapping. Load it ",
            "with that one, and save a ShardedView, which loads with any.");
      };
      listing = {detail::flat_tensors(source.flat_shards(), source.shards()),
                 {{{"flat_layout", [layout] { return layout; }, check}}}};
    }
    detail::annotate(listing, source.status());
    for (ListedTensor& tensor : listing.tensors) tensor.origin.source = source;
    return listing;
  }};
  part.own_view = [source] { return source.view(); };
  part.begin_access = [source](NativeStream on) { source.begin_access(on); };
  part.end_write = [source](NativeStream on) { source.end_write(on); };
  part.has_pending_gradients = [source] { return source.has_pending_gradients(); };
  part.place = source.memory();
  part.status = [source] { return source.status(); };
  parts_.push_back(std::move(part));
}

SHARDLIB_BODY Listing State::list(ViewRequest const& request) const {
  State viewed = *this;
  for (detail::StatePart& part : viewed.parts_) {
    if (!part.view) part.view = request.view;
  }
  return detail::list_state(request.group, viewed);
}

SHARDLIB_BODY State::State(std::initializer_list<State> states) {
  for (State const& state : states) add(state);
}

namespace detail {

inline State edited(State state, std::function<void(Listing&)> const& edit) {
  for (StatePart& part : parts_of(state)) {
    part.list = [list = std::move(part.list), edit](AnyGroup const& group, ViewKind kind) {
      Listing listing = list(group, kind);
      edit(listing);
      return listing;
    };
  }
  return state;
}

SHARDLIB_BODY Listing list_state(AnyGroup const& group, State const& state) {
  Listing all;
  for (StatePart const& part : parts_of(state)) {
    if (part.place == Memory::device && group.memory() != Memory::device) {
      throw UsageError("state that is on a GPU needs a group of GPUs. Pass the model's group.");
    }
    ViewChoice const view = part.view.value_or(part.own_view());
    Listing listing = part.list(group, view.kind);
    for (HeldTensor& tensor : listing.tensors) {
      tensor.view = view;
      all.tensors.push_back(std::move(tensor));
    }
    all.values.insert(all.values.end(), listing.values.begin(), listing.values.end());
  }
  return all;
}

SHARDLIB_BODY Listing agreed_listing(std::string_view what, AnyGroup const& group,
                                     State const& state) {
  Listing listing;
  std::string description;
  group.host().together(what, [&] {
    listing = list_state(group, state);
    description = listing.description();
  });
  group.host().agree(what, description);
  return listing;
}

SHARDLIB_BODY void require_between_steps(AnyGroup const& group, State const& state,
                                         std::string_view verb) {
  group.host().together("the check for pending gradients", [&] {
    if (std::ranges::none_of(parts_of(state),
                             [](auto& part) { return part.has_pending_gradients(); }))
      return;
    throw UsageError("cannot ", verb,
                     " between a backward pass and its step: the gradients so far ",
                     "are not in a checkpoint. Call `step` or `discard` first.");
  });
}

SHARDLIB_BODY void begin_access(AnyGroup const& group, State const& state) {
  for (StatePart const& part : parts_of(state)) {
    auto const status = part.status();
    auto const access = status ? status->access : SourceStatus::Access::none;
    part.begin_access(group.stream());
    if (status) status->access = access;  // the library never forgets to end a write
  }
  group.synchronize();
}

/// A source that is written whole is sound again, even if it was spoiled under another view.
inline void mark_as_loaded(std::span<HeldTensor const* const> written) {
  std::map<SourceStatus*, std::size_t> counts;
  for (HeldTensor const* const tensor : written) {
    SourceStatus* const status = tensor->origin.status.get();
    if (status == nullptr) continue;
    status->was_loaded = true;
    status->spoiled.erase(tensor->info);
    if (++counts[status] == tensor->tensors_in_source) status->spoiled.clear();
  }
}

SHARDLIB_BODY void writing(AnyGroup const& group, State const& state,
                           std::span<HeldTensor const* const> written, Callback<void()> write) {
  std::vector<std::shared_ptr<SourceStatus>> statuses;
  for (HeldTensor const* const tensor : written) {
    auto const& status = tensor->origin.status;
    if (!status || std::find(statuses.rbegin(), statuses.rend(), status) != statuses.rend())
      continue;
    status->require_own_weights("load");
    statuses.push_back(status);
  }
  auto const end_write = [&] {
    for (StatePart const& part : parts_of(state)) part.end_write(group.stream());
  };
  {
    auto const mark = [&](bool is_being_loaded) {
      for (StatePart const& part : parts_of(state)) {
        if (auto const status = part.status()) status->is_being_loaded = is_being_loaded;
      }
    };
    mark(true);
    Scope const loading{[&] { mark(false); }};
    begin_access(group, state);
    try {
      write();
    } catch (...) {
      for (HeldTensor const* const tensor : written) {
        if (is_guarded(*tensor)) tensor->origin.status->spoiled.insert(tensor->info);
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

}  // namespace detail

SHARDLIB_BODY State renamed(State state, Rename const& rename) {
  return detail::edited(std::move(state), [rename](detail::Listing& listing) {
    for (detail::HeldTensor& tensor : listing.tensors) {
      for (std::string const& name : std::exchange(tensor.names, {})) {
        if (auto other = tensor.origin.follow(name, rename))
          tensor.names.push_back(std::move(*other));
      }
    }
    std::erase_if(listing.tensors, [](auto const& tensor) { return tensor.names.empty(); });
    for (detail::ListedValue& value : std::exchange(listing.values, {})) {
      auto other = value.origin.follow(value.name, rename);
      if (!other) continue;
      value.name = std::move(*other);
      listing.values.push_back(std::move(value));
    }
  });
}

SHARDLIB_BODY State selected(State state, Selector const& select) {
  for (detail::StatePart& part : parts_of(state)) {
    part.list = [list = std::move(part.list), select](AnyGroup const& group, ViewKind /*kind*/) {
      Listing listing = list(group, ViewKind::sharded);
      std::erase_if(listing.tensors, [&](ListedTensor const& tensor) {
        return !select({tensor.name(), tensor.shape});
      });
      return listing;
    };
  }
  return state;
}

SHARDLIB_BODY State prefixed(std::string const& prefix, State state) {
  return renamed(std::move(state), [prefix](std::string const& name) { return prefix + name; });
}

SHARDLIB_BODY State cast_to(DType dtype, State state) {
  detail::require_cast_target(dtype);
  return detail::edited(std::move(state), [dtype](detail::Listing& listing) {
    for (detail::HeldTensor& tensor : listing.tensors) {
      if (detail::is_floating(tensor.dtype) && !tensor.is_exact) tensor.stored_dtype = dtype;
    }
  });
}

SHARDLIB_BODY void State::add(State const& other) {
  parts_.insert(parts_.end(), other.parts_.begin(), other.parts_.end());
}

}  // namespace shardlib
