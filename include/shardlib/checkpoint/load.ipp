#pragma once

#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/steps/loader.hpp>

#include <algorithm>

namespace shardlib {

namespace detail {

/// The metadata of a plain file is there for whoever wants it, and is never unexpected.
inline Values values_for(Listing const& listing, TensorFiles const& files) {
  Values values = files.values();
  if (files.saving_ranks() > 0) return values;
  std::erase_if(values, [&](auto const& value) {
    return !is_optional(value.first) &&
           std::ranges::count(listing.values, value.first, &HeldValue::name) == 0;
  });
  return values;
}

inline constexpr std::size_t cheap_to_verify_bytes = std::size_t{256} << 10;

inline std::size_t bytes_to_load(LoadPlan const& plan) {
  std::size_t bytes = 0;
  for (auto const& match : plan.matches()) {
    for (Shard const& shard : match.held->shards) bytes += bytes_of(shard.part.size(), shard.dtype);
  }
  return bytes;
}

SHARDLIB_BODY std::unique_ptr<TensorFiles> open_together(AnyGroup const& group,
                                                         std::filesystem::path const& path) {
  std::unique_ptr<TensorFiles> files;
  group.host().together("the opening of a checkpoint",
                        [&] { files = std::make_unique<TensorFiles>(path); });
  return files;
}

}  // namespace detail

SHARDLIB_BODY LoadReport load(AnyGroup const& group, TensorFiles const& files, State const& state,
                              LoadOptions const& options) {
  constexpr std::string_view what = "what is loaded";
  HostChannel const host = group.host();
  detail::TensorIndex const& store = store_of(files);
  detail::Listing const listing = detail::agreed_listing("the state to load", group, state);
  detail::require_between_steps(group, state, "load");
  detail::LoadPlan plan;
  std::string identity;
  detail::Loader loader{store, options};
  host.together(what, [&] {
    plan = {listing, files.tensors(), detail::values_for(listing, files), options,
            detail::quote_path(files.path())};
    // What cannot refuse use afterwards is read twice, and so is a share for which that costs
    // nothing.
    bool const verifies =
        options.verify_first || detail::bytes_to_load(plan) <= detail::cheap_to_verify_bytes;
    for (auto const& match : plan.matches())
      loader.check(match, verifies || !is_guarded(*match.held));
    identity = store.identity();
    // A checkpoint that lacks a file is damaged, even if this load has no need of that one.
    for (auto const& [name, file] : store.manifest().files) {
      if (std::cmp_equal(detail::hash_text(name) % host.size(), host.rank()))
        detail::require_listed(files.path() / name, file);
    }
  });
  host.agree(what, detail::concat("files with the checksum ", identity, '\n', plan.description()));
  detail::writing(group, state, plan.written(), [&] {
    for (bool const guarded : {true, false}) {
      host.together(what, [&] {
        try {
          for (auto const& match : plan.matches()) {
            if (is_guarded(*match.held) == guarded) loader.fill(group, match);
          }
        } catch (FileError const& error) {
          throw FileError(error.message(),
                          " The state is partly loaded, and cannot be used until a load succeeds.");
        }
      });
    }
    plan.assign_values();
  });
  return plan.report();
}

SHARDLIB_BODY LoadReport load(AnyGroup const& group, std::filesystem::path const& path,
                              State const& state, LoadOptions const& options) {
  return shardlib::load(group, *detail::open_together(group, path), state, options);
}

}  // namespace shardlib
