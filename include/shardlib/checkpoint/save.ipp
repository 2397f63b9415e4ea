#pragma once

#include <shardlib/checkpoint/format/safetensors_writer.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/checkpoint/steps/folder_steps.hpp>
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

namespace detail {

SHARDLIB_BODY void require_savable(AnyGroup const& group, State const& state) {
  Listing const listing = agreed_listing("the state to save", group, state);
  group.host().together("the plan of a save", [&] {
    if (group.rank() != 0) return;
    SavePlan const plan{listing, 0};
    lay_out(shard_header(plan.boxes_of(listing, plan.whole_file)));
    if (auto const fault =
            find_passed_limit(manifest_json(manifest_of(listing, {}, group.size())))) {
      throw FileError("a checkpoint's manifest ", *fault, ". Use fewer tensors, or shorter names.");
    }
  });
}

}  // namespace detail

}  // namespace shardlib
