#pragma once

#include <shardlib/checkpoint/state.hpp>
#include <shardlib/tensor/cast.hpp>

namespace shardlib {
namespace detail {

/// The view that edits a state's listing.
template <bool TakesFlatForm>
struct Edited {
  static constexpr bool takes_flat_form = TakesFlatForm;
  State state;
  std::function<void(Listing&)> edit;

  [[nodiscard]] Listing list(ViewRequest const& request) const {
    Listing listing = state.list(request);
    edit(listing);
    return listing;
  }
};

/// The view that replaces the choice of any view outside it.
struct Chosen {
  State state;
  ViewChoice view;

  [[nodiscard]] Listing list(ViewRequest const& request) const {
    return state.list({request.group, view});
  }
};

}  // namespace detail

SHARDLIB_BODY State::State(SourceRef const& source)
    : parts_{
          [source](ViewRequest const& request) { return detail::list_source(source, request); }} {}

SHARDLIB_BODY State::State(std::initializer_list<State> states) {
  for (State const& state : states) add(state);
}

SHARDLIB_BODY void State::add(State const& other) {
  parts_.insert(parts_.end(), other.parts_.begin(), other.parts_.end());
}

SHARDLIB_BODY Listing State::list(ViewRequest const& request) const {
  Listing all;
  for (auto const& part : parts_) all.add(part(request));
  return all;
}

SHARDLIB_BODY State mapped(State state, std::function<void(Listing&)> mapping) {
  if (!mapping) throw UsageError("`mapped` was given an empty function. Give it the rules.");
  return detail::Edited<false>{std::move(state), std::move(mapping)};
}

SHARDLIB_BODY State selected(State state, Selector const& select) {
  auto const pick = [select](Listing& listing) {
    if (listing.tensors.empty()) return;
    std::string const example = listing.tensors.front().name();
    std::erase_if(listing.tensors,
                  [&](ListedTensor const& tensor) { return !select(tensor.info()); });
    if (!listing.tensors.empty()) return;
    throw UsageError("a selector picks none of a state's tensors, which have names such as ",
                     detail::quote(example), ". Correct it, or leave that state out.");
  };
  return mapped(std::move(state), pick);
}

SHARDLIB_BODY State renamed(State state, Rename const& rename) {
  if (state.empty()) return state;
  return detail::Edited<true>{std::move(state),
                              [rename](Listing& listing) { listing.rename(rename); }};
}

SHARDLIB_BODY State prefixed(std::string const& prefix, State state) {
  return renamed(std::move(state), [prefix](std::string const& name) { return prefix + name; });
}

SHARDLIB_BODY State cast_to(DType dtype, State state) {
  detail::require_cast_target(dtype);
  auto const cast = [dtype](Listing& listing) {
    for (ListedTensor& tensor : listing.tensors) {
      if (detail::is_floating(tensor.dtype) && !tensor.keeps_dtype) tensor.stored_dtype = dtype;
    }
  };
  return detail::Edited<true>{std::move(state), cast};
}

SHARDLIB_BODY State in_view(ViewChoice const& view, State state) {
  return detail::Chosen{std::move(state), view};
}

}  // namespace shardlib
