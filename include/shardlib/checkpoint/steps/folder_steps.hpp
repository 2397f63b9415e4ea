#pragma once

#include <shardlib/checkpoint/options.hpp>
#include <shardlib/comm/host_channel.hpp>

// What saving and exporting have in common.

namespace shardlib::detail {

/// Collective. Checks the files' names and sizes, and that all ranks give the same.
void agree_on_side_files(HostChannel const& host, SideFiles const& files,
                         SideFiles const& nested_files = {});

/// Collective. No rank returns or throws before every rank has ended `work` and so tidied up: the
/// first to go might end the job.
void run_to_the_end(HostChannel const& host, Callback<void()> work);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/checkpoint/steps/folder_steps.ipp>
#endif
