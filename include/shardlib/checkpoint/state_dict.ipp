#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/load_plan.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>
#include <shardlib/core/box_geometry.hpp>
#include <shardlib/tensor/cast.hpp>
#include <shardlib/tensor/mover.hpp>
#include <shardlib/tensor/spec.hpp>

#include <algorithm>
#include <set>
#include <span>
#include <utility>

namespace shardlib {

namespace detail {

/// This rank's slice of a flat buffer. A replica has none, and nor has a rank whose slice is empty.
inline std::optional<Box> primary_slice(ListedTensor const& held) {
  std::optional<Box> slice;
  for (Piece const& piece : held.pieces) {
    if (!piece.primary || !std::exchange(slice, piece.box)) continue;
    throw UsageError("a rank holds several slices of ", quote(held.name()),
                     ", and a state dict has room for one. Use a ShardedView.");
  }
  return slice;
}

/// This rank's entry for a tensor, with memory but no values yet.
inline StateDict::Tensor make_entry(AnyGroup const& group, ListedTensor const& held) {
  bool const on_host = held.view.offload_to_host || group.memory() != Memory::device;
  StateDict::Tensor entry{
      held.shape, held.stored_dtype, on_host ? Memory::host : Memory::device, {}, {}};
  if (held.view.kind == ViewKind::full) {
    if (!held.view.rank0_only || group.rank() == 0) entry.box = Box::whole(held.shape);
  } else if (held.is_flat) {
    entry.box = primary_slice(held);
  } else {
    for (Box const& box : ChunkSpec{}.boxes(held.shape, group.rank(), group.size())) {
      if (box.numel() > 0) entry.box = box;
    }
  }
  std::size_t const bytes = entry.box ? bytes_of(entry.box->numel(), entry.dtype) : 0;
  entry.data =
      on_host ? allocate(Cpu::default_allocator(), bytes, nullptr) : group.allocate_local(bytes);
  return entry;
}

inline std::vector<Piece> pieces_of(StateDict::Tensor const& tensor) {
  if (!tensor.box) return {};
  return {{*tensor.box, tensor.data.get(), tensor.dtype, tensor.memory}};
}

inline constexpr std::string_view dict_to_load = "the state dict to load";

/// Collective. The dicts' parts of each tensor that the plan loads. If any ranks have the whole of
/// one, only the first of them offers it.
inline std::vector<HeldTensor> offers_in(HostChannel const& host, StateDict const& dict,
                                         LoadPlan const& plan) {
  std::vector<HeldTensor> offers;
  std::vector<std::uint8_t> is_whole;
  for (auto const& match : plan.matches()) {
    StoredTensor const& stored = *match.stored.front();
    HeldTensor& offer = offers.emplace_back(HeldTensor{stored.name, stored.shape, stored.dtype});
    if (auto const own = dict.tensors.find(stored.name); own != dict.tensors.end())
      offer.pieces = pieces_of(own->second);
    is_whole.push_back(!offer.pieces.empty() && offer.pieces[0].box == Box::whole(stored.shape));
  }
  auto const all = host.all_gather_lists(dict_to_load, std::move(is_whole));
  for (std::size_t i = 0; i < offers.size(); ++i) {
    auto const first = std::ranges::find_if(all, [&](auto const& theirs) { return theirs[i]; });
    if (first != all.end() && first - all.begin() != host.rank()) offers[i].pieces.clear();
  }
  return offers;
}

inline void require_one_dict(std::span<LaidOutTensor const> offers) {
  std::set<Layout const*> checked;
  for (LaidOutTensor const& offer : offers) {
    if (!checked.insert(offer.layout.get()).second) continue;
    std::uint64_t marks = 0;
    for (Layout::Cell const& cell : offer.layout->cells())
      marks += tiling_mark(cell.box) * cell.holders.size();
    if (marks == tiling_mark(Box::whole(offer.shape))) continue;
    throw ShapeError("the ranks' state dicts do not hold each element of ", quote(offer.name),
                     " once. Give every rank its part of one state dict.");
  }
}

/// Where several of a tied tensor's names are there, this rank's parts of them must be equal.
inline void require_tied_alike(AnyGroup const& group, StateDict const& dict,
                               LoadPlan::Match const& match) {
  auto const content = [&](StateDict::Tensor const& tensor) {
    std::string bytes(tensor.box ? bytes_of(tensor.box->numel(), tensor.dtype) : 0, '\0');
    group.synchronize();
    group.copy(bytes.data(), tensor.data.get(), bytes.size());
    return bytes;
  };
  auto const first = dict.tensors.find(match.stored.front()->name);
  for (StoredTensor const* const stored : match.stored) {
    auto const other = dict.tensors.find(stored->name);
    if (first == dict.tensors.end() || other == dict.tensors.end() ||
        other->second.data == first->second.data ||
        content(other->second) == content(first->second))
      continue;
    throw FileError(quote(first->first), " and ", quote(other->first),
                    " in the state dict differ, but both load into the one tensor ",
                    quote(match.held->name()), ". Untie them, or erase one.");
  }
}

}  // namespace detail

SHARDLIB_BODY StateDict state_dict(AnyGroup const& group, State const& state) {
  Listing const listing = detail::agreed_listing("a state dict", group, state);
  detail::require_unscaled(listing, "a state dict");
  StateDict dict{{}, detail::agreed_values(group.host(), listing)};
  detail::begin_access(group, listing);
  detail::require_equal_replicas(group, listing);
  std::vector<HeldTensor> from;
  std::vector<HeldTensor> to;
  group.host().together("a state dict", [&] {
    for (ListedTensor const& held : listing.tensors) {
      StateDict::Tensor const entry = detail::make_entry(group, held);
      from.push_back(detail::to_read(held, group.rank()));
      to.push_back({held.name(), held.shape, entry.dtype, detail::pieces_of(entry)});
      if (held.view.rank0_only && group.rank() != 0 && !entry.box) continue;
      for (std::string const& name : held.names) dict.tensors[name] = entry;
    }
  });
  detail::Mover{group, detail::default_staging_bytes}.move(std::move(from), std::move(to));
  return dict;
}

SHARDLIB_BODY LoadReport load_state_dict(AnyGroup const& group, StateDict const& dict,
                                         State const& state, LoadOptions const& options) {
  constexpr std::string_view what = detail::dict_to_load;
  HostChannel const host = group.host();
  bool const is_flat =
      host.all_gather(what, detail::has_flat_form(dict.values) ? 1 : 0).front() != 0;
  Listing const listing = detail::agreed_listing(what, group, state, is_flat);
  detail::require_between_steps(group, listing, "load");
  std::string contents;
  host.together(what, [&] {
    detail::Manifest own{.ranks = group.size(), .values = dict.values};
    for (auto const& [name, tensor] : dict.tensors) {
      own.tensors[name].tensor = detail::stored_as(name, tensor.shape, tensor.dtype);
    }
    contents = detail::manifest_json(own);
  });
  auto const first = detail::parse_manifest(host.broadcast(what, contents, 0), "the state dict");
  std::vector<StoredTensor> tensors;
  for (auto const& [name, entry] : first.tensors) tensors.push_back(entry.tensor);
  detail::LoadPlan plan;
  host.together(what, [&] {
    plan = {listing, tensors, first.values, options, "the state dict"};
    for (auto const& match : plan.matches()) detail::require_tied_alike(group, dict, match);
    for (StoredTensor const& stored : tensors) {
      auto const own = dict.tensors.find(stored.name);
      if (own == dict.tensors.end() ||
          (own->second.shape == stored.shape && own->second.dtype == stored.dtype))
        continue;
      throw ShapeError(detail::quote(stored.name),
                       " differs from rank 0's in shape or dtype. Give ",
                       "every rank its part of one state dict.");
    }
  });
  host.agree(what, plan.description());

  // All that can be refused is planned first, so that a refusal leaves the state as it was.
  std::vector<HeldTensor> wanted;
  for (ListedTensor const* const held : plan.written())
    wanted.push_back({held->name(), held->shape, held->dtype, held->pieces});
  auto const from = detail::exchange_layouts(host, detail::offers_in(host, dict, plan));
  auto const to = detail::exchange_layouts(host, std::move(wanted));
  detail::require_one_dict(from);
  detail::Mover mover{group, options.staging_bytes};
  detail::TransferPlan moves;
  host.together(what, [&] {
    moves = {from, to, group.rank(), group.size()};
    mover.reserve(moves, group.stream());
  });
  detail::writing(group, listing, plan.written(), [&] {
    mover.run(moves, from, to, group.stream());
    group.synchronize();
    plan.assign_values();
  });
  return plan.report();
}

}  // namespace shardlib
