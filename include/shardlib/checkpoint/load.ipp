#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/quantized_rows.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/loader.hpp>

#include <algorithm>

namespace shardlib {

namespace detail {

/// The stored values that concern a load. A plain file's metadata is never unexpected, so only
/// the values that the state asks for count.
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
    for (Piece const& piece : match.held->pieces) bytes += bytes_of(piece.box.numel(), piece.dtype);
  }
  return bytes;
}

}  // namespace detail

SHARDLIB_BODY TensorFiles open_tensor_files(AnyGroup const& group,
                                            std::filesystem::path const& path) {
  std::unique_ptr<TensorFiles> files;
  group.host().together("the opening of a checkpoint",
                        [&] { files = std::make_unique<TensorFiles>(path); });
  return *files;
}

SHARDLIB_BODY LoadReport detail::load_with_remedy(AnyGroup const& group, TensorFiles const& files,
                                                  State const& state, LoadOptions const& options,
                                                  std::string_view remedy) {
  constexpr std::string_view what = "what is loaded";
  HostChannel const host = group.host();
  TensorIndex const& index = tensor_index_of(files);
  Listing const listing =
      agreed_listing("the state to load", group, state, has_flat_form(files.values()));
  require_plain_rows(listing, "a load");
  require_between_steps(group, listing, "load");
  LoadPlan plan;
  std::string identity;
  Loader loader{group, index, options, scaled_tile_of(listing)};
  host.together(what, [&] {
    plan = {listing, files.tensors(),          values_for(listing, files),
            options, quote_path(files.path()), index.unread(),
            remedy};
    // Memory that cannot refuse use after a failed load is verified before it is written. So is
    // all of a rank's share, if that is so small that reading it twice costs nothing.
    bool const verifies = options.verify_first || bytes_to_load(plan) <= cheap_to_verify_bytes;
    for (auto const& match : plan.matches())
      loader.check(match, verifies || !is_guarded(*match.held));
    identity = index.identity();
    // A checkpoint that lacks a file is damaged, even if this load has no need of that one.
    for (auto const& [name, file] : index.manifest().files) {
      if (std::cmp_equal(hash_text(name) % host.size(), host.rank()))
        require_listed(files.path() / name, file);
    }
  });
  host.agree(what, concat("files with the checksum ", identity, '\n', plan.description()));
  loader.settle_crcs(plan.matches());
  writing(group, listing, plan.written(), [&] {
    for (bool const guarded : {true, false}) {
      host.together(what, [&] {
        try {
          for (auto const& match : plan.matches()) {
            if (is_guarded(*match.held) == guarded) loader.fill(match);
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

SHARDLIB_BODY LoadReport load(AnyGroup const& group, TensorFiles const& files, State const& state,
                              LoadOptions const& options) {
  return detail::load_with_remedy(group, files, state, options, detail::remedy_of_load);
}

SHARDLIB_BODY LoadReport load(AnyGroup const& group, std::filesystem::path const& path,
                              State const& state, LoadOptions const& options) {
  return shardlib::load(group, open_tensor_files(group, path), state, options);
}

}  // namespace shardlib
