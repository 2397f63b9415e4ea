#pragma once

#include <shardlib/checkpoint/steps/listing.hpp>
#include <shardlib/comm/any_group.hpp>
#include <shardlib/core/access.hpp>

#include <functional>
#include <initializer_list>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

/// Maps a name to another, or to nothing, which leaves that name out.
using Rename = std::function<std::optional<std::string>(std::string const&)>;

namespace detail {

/// One source, with its type erased.
struct StatePart {
  std::function<Listing(AnyGroup const&, ViewKind)> list;
  /// The source's own choice, which counts unless there is a `view`.
  std::function<ViewChoice()> own_view = [] { return ViewChoice{}; };
  std::optional<ViewChoice> view{};
  std::function<void(NativeStream)> begin_access = [](NativeStream /*stream*/) {};
  std::function<void(NativeStream)> end_write = begin_access;
  std::function<bool()> has_pending_gradients = [] { return false; };
  Memory place = Memory::host;
};

/// What is among the ordinary `shards` too, such as a model's buffer, is not flat.
inline std::vector<HeldTensor> flat_tensors(std::span<Shard const> flat,
                                            std::span<Shard const> shards) {
  std::set<std::string_view> ordinary;
  for (Shard const& shard : shards) ordinary.insert(shard.tensor->name);
  std::vector<HeldTensor> tensors = held_tensors(flat);
  for (HeldTensor& tensor : tensors)
    tensor.is_flat = tensor.shape.ndim() == 1 && !ordinary.contains(tensor.name());
  return tensors;
}

template <class Source>
Listing list_source(Source& source, [[maybe_unused]] ViewKind kind) {
  if constexpr (requires { source.flat_shards(); }) {
    if (kind == ViewKind::local) {
      std::uint64_t const layout = hash_text(source.flat_layout());
      auto const check = [layout](std::string const& saved) -> std::function<void()> {
        if (saved == concat(layout)) return [] {};
        throw FileError(
            "shows that the local view was saved with another model or wrapping. Load it ",
            "with that one, and save a ShardedView, which loads with any.");
      };
      return {flat_tensors(source.flat_shards(), source.shards()),
              {{"flat_layout", [layout] { return concat(layout); }, check}}};
    }
  }
  Listing listing{held_tensors(source.shards())};
  // The library keeps the replicas of a model and of its optimizer equal. Others are the user's.
  for (HeldTensor& tensor : listing.tensors) {
    tensor.compares_replicas = !requires { source.has_pending_gradients(); };
  }
  return listing;
}

template <class Source>
StatePart part_of(Source& source) {
  using Place = typename Source::Place;
  StatePart part{
      [&source](AnyGroup const& /*group*/, ViewKind kind) { return list_source(source, kind); }};
  if constexpr (requires { ViewChoice{source.view()}; })
    part.own_view = [&source] { return source.view(); };
  part.begin_access = [&source](NativeStream on) { source.begin_access(stream_from<Place>(on)); };
  part.end_write = [&source](NativeStream on) { source.end_write(stream_from<Place>(on)); };
  if constexpr (requires { source.has_pending_gradients(); }) {
    part.has_pending_gradients = [&source] { return source.has_pending_gradients(); };
  }
  part.place = Place::memory;
  return part;
}

}  // namespace detail

/// Named tensors and values that are saved or loaded together: `{model, optimizer, value(...)}`.
///
/// It refers to its sources, which must outlive it, and reads them only when it is used.
/// Building one does not communicate.
class State {
 public:
  State() = default;

  /// All of a source's tensors, under their own names and in its own choice of view.
  template <ShardSource Source>
  State(Source& source) : parts_{detail::part_of(source)} {}

  /// All their entries, in order. Every rank gives the same order.
  State(std::initializer_list<State> states) {
    for (State const& state : states) add(state);
  }

  /// Appends its entries. `other` may then go, but its sources must stay.
  void add(State const& other) {
    parts_.insert(parts_.end(), other.parts_.begin(), other.parts_.end());
  }

  /// @{
  /// The library's way in.
  friend std::vector<detail::StatePart>& parts_of(State& state) { return state.parts_; }
  friend std::vector<detail::StatePart> const& parts_of(State const& state) { return state.parts_; }
  /// @}

 private:
  friend struct detail::Access;

  explicit State(detail::StatePart part) : parts_{std::move(part)} {}

  std::vector<detail::StatePart> parts_;
};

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

inline Listing list_state(AnyGroup const& group, State const& state) {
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

/// Collective.
inline Listing agreed_listing(std::string_view what, AnyGroup const& group, State const& state) {
  Listing listing;
  std::string description;
  group.host().together(what, [&] {
    listing = list_state(group, state);
    description = listing.description();
  });
  group.host().agree(what, description);
  return listing;
}

/// Collective. `verb` is what cannot be done otherwise.
inline void require_between_steps(AnyGroup const& group, State const& state,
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

/// Collective. Afterwards the host may read and write the shards.
inline void begin_access(AnyGroup const& group, State const& state) {
  for (StatePart const& part : parts_of(state)) part.begin_access(group.stream());
  group.synchronize();
}

/// Collective. What is derived from the shards follows even a write that fails midway.
inline void writing(AnyGroup const& group, State const& state, Callback<void()> write) {
  auto const end_write = [&] {
    for (StatePart const& part : parts_of(state)) part.end_write(group.stream());
  };
  begin_access(group, state);
  try {
    write();
  } catch (...) {
    ignoring_errors(end_write);
    throw;
  }
  end_write();
}

}  // namespace detail

/// The same state under other names.
inline State renamed(State state, Rename const& rename) {
  return detail::edited(std::move(state), [rename](detail::Listing& listing) {
    for (detail::HeldTensor& tensor : listing.tensors) {
      for (std::string const& name : std::exchange(tensor.names, {})) {
        if (auto other = rename(name)) tensor.names.push_back(std::move(*other));
      }
    }
    std::erase_if(listing.tensors, [](auto const& tensor) { return tensor.names.empty(); });
    for (detail::HeldValue& value : std::exchange(listing.values, {})) {
      if (auto other = rename(value.name))
        listing.values.push_back({*other, value.text, value.parse});
    }
  });
}

/// The same state with `prefix` before every name. No dot is added.
inline State prefixed(std::string const& prefix, State state) {
  return renamed(std::move(state), [prefix](std::string const& name) { return prefix + name; });
}

/// The same state, with its floating tensors saved in `dtype`. That includes scores, counts and
/// scales, so keep those outside a narrow cast if you will resume from it.
inline State cast_to(DType dtype, State state) {
  detail::require_cast_target(dtype);
  return detail::edited(std::move(state), [dtype](detail::Listing& listing) {
    for (detail::HeldTensor& tensor : listing.tensors) {
      if (detail::is_floating(tensor.dtype)) tensor.stored_dtype = dtype;
    }
  });
}

}  // namespace shardlib
