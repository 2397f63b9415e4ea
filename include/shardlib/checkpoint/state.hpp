#pragma once

#include <shardlib/checkpoint/options.hpp>
#include <shardlib/checkpoint/steps/listing.hpp>
#include <shardlib/comm/any_group.hpp>
#include <shardlib/core/access.hpp>
#include <shardlib/core/hash.hpp>

#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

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
  /// Null for an entry that has no source.
  std::function<std::shared_ptr<SourceStatus>()> status = [] { return nullptr; };
};

}  // namespace detail

using Listing = detail::Listing;
using ListedTensor = detail::HeldTensor;

/// What a state is asked to list.
struct ViewRequest {
  AnyGroup const& group;
  std::optional<ViewChoice> view{};
};

/// Named tensors and values that are saved or loaded together: `{model, optimizer, value(...)}`.
///
/// It refers to its sources, which must outlive it, and reads them only when it is used.
/// Building one does not communicate.
class State {
 public:
  State() = default;

  /// All of a source's tensors, under their own names and in its own choice of view.
  template <ShardSource Source>
  State(Source& source) : State(SourceRef(source)) {}
  State(SourceRef const& source);

  /// All their entries, in order. Every rank gives the same order.
  State(std::initializer_list<State> states);

  /// Appends its entries. `other` may then go, but its sources must stay.
  void add(State const& other);

  [[nodiscard]] bool empty() const { return parts_.empty(); }
  [[nodiscard]] Listing list(ViewRequest const& request) const;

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

Listing list_state(AnyGroup const& group, State const& state);

/// Collective.
Listing agreed_listing(std::string_view what, AnyGroup const& group, State const& state);

/// Collective. `verb` is what cannot be done otherwise.
void require_between_steps(AnyGroup const& group, State const& state, std::string_view verb);

/// Collective. Afterwards the host may read and write the shards.
void begin_access(AnyGroup const& group, State const& state);

/// Collective. Runs a load's `write` of some tensors of the state. If that fails, their sources
/// refuse all use until a later load has filled them.
void writing(AnyGroup const& group, State const& state, std::span<HeldTensor const* const> written,
             Callback<void()> write);

}  // namespace detail

State selected(State state, Selector const& select);

/// The same state under other names.
State renamed(State state, Rename const& rename);

/// The same state with `prefix` before every name. No dot is added.
State prefixed(std::string const& prefix, State state);

/// The same state, with its weights, their averages and your own floating arrays saved in `dtype`.
/// Moments, scores, counts and scales keep their own.
State cast_to(DType dtype, State state);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/state.ipp>
#endif
