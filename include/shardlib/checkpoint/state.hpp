#pragma once

#include <shardlib/checkpoint/listing.hpp>

#include <concepts>
#include <functional>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace shardlib {

/// Decides what checkpoints, exports and state dicts see of some states. `list` asks those states
/// for their listings, and returns them edited. It runs at each use, must give the same entries on
/// every rank, and neither communicates nor touches a tensor's values.
///
/// A view sees a model's own tensors even inside a `LocalView`. One that makes sense for flat
/// buffers too, as a prefix does, has `static constexpr bool takes_flat_form = true`.
template <class View>
concept CheckpointView =
    std::copy_constructible<View> && requires(View const& view, ViewRequest const& request) {
      { view.list(request) } -> std::same_as<Listing>;
    };

struct FullOptions;

/// Named tensors and values that are saved or loaded together: `{model, optimizer, value(...)}`.
///
/// It refers to its sources, which must outlive it, and reads them only when it is used.
/// Building one does not communicate.
class State {
 public:
  State() = default;

  /// @{
  /// All of a source's tensors, under their own names and in its own choice of view.
  template <ShardSource Source>
  State(Source& source) : State(SourceRef(source)) {}
  State(SourceRef const& source);
  /// @}

  /// What a `CheckpointView` shows. The state keeps a copy of the view. The constraint only steps
  /// aside for other constructors, so that a wrong type meets the assertion.
  template <class View>
    requires(std::is_class_v<View> && !std::same_as<View, FullOptions> &&
             !std::derived_from<View, State> && !std::derived_from<View, SourceRef> &&
             !ShardSource<View>)
  State(View const& view) {
    static_assert(CheckpointView<View>,
                  "shardlib: a view must be copyable and have `Listing list(ViewRequest const&) "
                  "const`, and a source needs `Place`, `shards`, `begin_access` and `end_write`");
    constexpr bool takes_flat_form = requires { requires View::takes_flat_form; };
    parts_.emplace_back([view](ViewRequest request) {
      if (!takes_flat_form) request.allows_flat_form = false;
      Listing listing = view.list(request);
      detail::check_edits(listing);
      return listing;
    });
  }

  /// All their entries, in order. Every rank gives the same order.
  State(std::initializer_list<State> states);

  /// Appends its entries. `other` may then go, but its sources must stay.
  void add(State const& other);

  /// Whether nothing has been put in it.
  [[nodiscard]] bool empty() const { return parts_.empty(); }

  /// Its entries as they are now. It is not collective, and reads no tensor's values.
  [[nodiscard]] Listing list(ViewRequest const& request) const;

 private:
  std::vector<std::function<Listing(ViewRequest const&)>> parts_;
};

/// The tensors of a state that `select` picks, and all of its values. It has no flat form.
/// Using it throws a UsageError if the state has tensors and none is picked.
State selected(State state, Selector const& select);

/// The same state in the layout that `mapping` gives it, by calling the rules of a `Listing`. It
/// serves loads, saves, exports, state dicts and transfers alike, and has no flat form. The state
/// keeps a copy of the function, and calls it at each use.
State mapped(State state, std::function<void(Listing&)> mapping);

/// The same state under other names.
State renamed(State state, Rename const& rename);

/// The same state with `prefix` before every name. No dot is added.
State prefixed(std::string const& prefix, State state);

/// The same state, with its weights, their averages and your own floating arrays saved in `dtype`.
/// Moments, scores, counts, scales and frozen tensors with a dtype of their own keep theirs.
State cast_to(DType dtype, State state);

/// The same state in a view that is chosen at run time. What is already in a view keeps that.
State in_view(ViewChoice const& view, State state);

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/state.ipp>
#endif
