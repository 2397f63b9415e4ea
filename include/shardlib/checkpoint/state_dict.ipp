#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/format/manifest.hpp>
#include <shardlib/checkpoint/state_dict.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/load_plan.hpp>
#include <shardlib/checkpoint/steps/replicas.hpp>
#include <shardlib/core/box_geometry.hpp>
#include <shardlib/tensor/cast.hpp>
#include <shardlib/tensor/redistribute.hpp>
#include <shardlib/tensor/spec.hpp>

#include <algorithm>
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

/// Collective. This rank's pieces of each tensor that the plan loads. They are checked before
/// anything is written.
inline std::vector<std::vector<Piece>> whole_sources(HostChannel const& host, StateDict const& dict,
                                                     LoadPlan const& plan) {
  struct Offer {
    std::uint64_t mark;
    Index elements;
  };
  std::vector<std::vector<Piece>> sources;
  for (auto const& match : plan.matches()) {
    StoredTensor const& stored = *match.stored.front();
    auto const own = dict.tensors.find(stored.name);
    auto& from = sources.emplace_back(own == dict.tensors.end() ? std::vector<Piece>{}
                                                                : pieces_of(own->second));
    auto const offers = host.all_gather(
        "the state dict to load",
        from.empty() ? Offer{0, 0} : Offer{tiling_mark(from[0].box), from[0].box.numel()});
    // If several ranks have the whole tensor, the first one's copy is used.
    auto const owner =
        std::ranges::find(offers, stored.shape.numel(), &Offer::elements) - offers.begin();
    if (!from.empty()) from[0].primary = owner == host.size() || owner == host.rank();
    std::uint64_t marks = 0;
    for (Offer const& offer : offers) marks += offer.mark;
    if (owner < host.size() || marks == tiling_mark(Box::whole(stored.shape))) continue;
    throw ShapeError("the ranks' state dicts do not hold each element of ", quote(stored.name),
                     " once. Give every rank its part of one state dict.");
  }
  return sources;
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
  detail::Redistributor mover{group, detail::default_staging_bytes};
  for (ListedTensor const& held : listing.tensors) {
    StateDict::Tensor entry{};
    group.host().together("a state dict", [&] { entry = detail::make_entry(group, held); });
    mover.run(held.name(), held.shape, held.dtype, detail::to_read(held, group.rank()).pieces,
              entry.dtype, detail::pieces_of(entry));
    if (held.view.rank0_only && group.rank() != 0) continue;
    for (std::string const& name : held.names) dict.tensors[name] = entry;
  }
  return dict;
}

SHARDLIB_BODY LoadReport load_state_dict(AnyGroup const& group, StateDict const& dict,
                                         State const& state, LoadOptions const& options) {
  constexpr std::string_view what = "the state dict to load";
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
  detail::Redistributor mover{group, options.staging_bytes};
  std::vector<std::vector<Piece>> const sources = detail::whole_sources(host, dict, plan);
  detail::writing(group, listing, plan.written(), [&] {
    for (std::size_t i = 0; auto const& [held, names] : plan.matches()) {
      mover.run(names.front()->name, held->shape, names.front()->dtype, sources[i++], held->dtype,
                held->pieces);
    }
    plan.assign_values();
  });
  return plan.report();
}

}  // namespace shardlib
