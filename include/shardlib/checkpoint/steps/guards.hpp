#pragma once

#include <shardlib/checkpoint/format/stored_tensor.hpp>
#include <shardlib/checkpoint/state.hpp>
#include <shardlib/tensor/holdings.hpp>

// What every use of a state owes to its sources. They are found from the entries that the views
// have left, so no view can get round them.

namespace shardlib::detail {

/// Whether the tensor's sources can all refuse use after a load that failed midway.
bool is_guarded(ListedTensor const& tensor);

/// Collective. Lists a state, and throws unless names are unique and all ranks list the same.
Listing agreed_listing(std::string_view what, AnyGroup const& group, State const& state,
                       bool allows_flat_form = true);

/// Whether these stored values come from a local view. Other files hold tensors by their names,
/// even for a model whose own choice is the local view.
bool has_flat_form(Values const& values);

/// Collective. Throws if a source has gradients that no step has used. `verb` is what is refused.
void require_between_steps(AnyGroup const& group, Listing const& listing, std::string_view verb);

/// The padding that a write of these tensors zeroes, each once.
std::vector<Origin::Padding const*> padding_of(std::span<ListedTensor const* const> written);

/// A listing's sources, and what a write of some of its tensors does to theirs. A tensor is filled
/// once every element is written, perhaps through several entries.
std::vector<HeldSource> held_sources(Listing const& listing,
                                     std::span<ListedTensor const* const> written = {});

/// Collective. Afterwards the host may read and write the shards.
void begin_access(AnyGroup const& group, Listing const& listing);

/// Collective. Runs a load's `write` of some tensors of the listing, and zeroes their padding. If
/// that fails, their sources refuse all use until a later load has filled them.
void writing(AnyGroup const& group, Listing const& listing,
             std::span<ListedTensor const* const> written, Callback<void()> write);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/guards.ipp>
#endif
