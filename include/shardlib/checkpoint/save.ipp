#pragma once

#include <shardlib/checkpoint/block_scaled.hpp>
#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
#include <shardlib/checkpoint/steps/guards.hpp>
#include <shardlib/checkpoint/steps/save_job.hpp>

namespace shardlib {

SHARDLIB_BODY void save(AnyGroup const& group, std::filesystem::path const& folder,
                        State const& state, SaveOptions const& options) {
  detail::run_to_the_end(group.host(), [&] {
    detail::SaveJob job{group, folder, state, options};
    job.write(group);
    group.host().together("the commit of a checkpoint", [&] {
      if (group.rank() == 0) job.commit();
    });
    job.delete_replaced(group.host());
  });
}

SHARDLIB_BODY void check_savable(AnyGroup const& group, State const& state) {
  Listing const listing = detail::agreed_listing("the state to save", group, state);
  detail::require_unscaled(listing, "a save");
  group.host().together("the plan of a save", [&] {
    if (group.rank() != 0) return;
    detail::SavePlan const plan{listing, 0};
    lay_out(detail::shard_header(plan.pieces_in(listing, plan.whole_file)));
    std::string const manifest = manifest_json(detail::manifest_of(listing, {}, group.size()));
    if (auto const fault = detail::find_passed_limit(manifest))
      throw FileError("a checkpoint's manifest ", *fault, ". Use fewer tensors, or shorter names.");
  });
}

}  // namespace shardlib
