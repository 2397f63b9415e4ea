#pragma once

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
    group.host().together("the deletion of an old checkpoint", [&] { job.delete_replaced(); });
  });
}

}  // namespace shardlib
