#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/holdings_of.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>

#include <map>

namespace shardlib {

SHARDLIB_BODY Holdings holdings_of(AnyGroup const& group, State const& state) {
  Listing const listing =
      detail::agreed_listing("an end of a transfer", group, state, /*allows_flat_form=*/false);
  detail::require_unscaled(listing, "a transfer");
  for (ListedValue const& value : listing.values) {
    if (!value.origin.parts.empty() || value.is_first_ranks) continue;
    throw UsageError("a transfer moves only tensors, but its state has the value ",
                     detail::quote(value.name), ". Make that `replicated`, or leave it out.");
  }
  Holdings holdings;
  std::vector<ListedTensor const*> all;
  // A transfer cannot compare counts, so they are shown in a way that it refuses wherever several
  // would become one: those of a cut tensor are tied, and those of joined ones are all primary.
  std::map<TensorInfo const*, std::size_t> counts;
  for (ListedTensor const& tensor : listing.tensors) {
    all.push_back(&tensor);
    Origin const& origin = tensor.origin;
    HeldTensor held{tensor.name(), tensor.shape, tensor.dtype, tensor.pieces,
                    tensor.info().aliases};
    if (group.rank() == 0) held.zeros = origin.zeros;
    if (origin.is_count) {
      for (Piece& piece : held.pieces) piece.primary = tensor.pieces.front().primary;
      std::size_t position = holdings.tensors.size();
      for (Origin::Part const& part : origin.parts)
        position = std::min(position, counts.emplace(part.tensor, position).first->second);
      if (position < holdings.tensors.size()) {
        HeldTensor& first = holdings.tensors[position];
        first.aliases.push_back(held.name);
        if (origin.parts.size() > 1)
          first.pieces.insert(first.pieces.end(), held.pieces.begin(), held.pieces.end());
        continue;
      }
    }
    holdings.tensors.push_back(std::move(held));
  }
  holdings.sources = detail::held_sources(listing, all);
  for (Origin::Padding const* const padding : detail::padding_of(all))
    holdings.padding.insert(holdings.padding.end(), padding->pieces.begin(), padding->pieces.end());
  return holdings;
}

}  // namespace shardlib
