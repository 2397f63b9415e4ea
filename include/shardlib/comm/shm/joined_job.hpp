#pragma once

#include <shardlib/comm/shm/process_job.hpp>
#include <shardlib/comm/transport.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace shardlib::detail {

/// Lets a wider job make progress, and returns what has ended that, if anything has.
using OuterJobPoll = std::function<std::optional<Failure>()>;

/// Collective. The transport of processes on one host that have agreed on a `random_job_name`.
std::shared_ptr<Transport> join_on_host(std::string const& name, int rank,
                                        JobSettings const& settings, OuterJobPoll outside = {});

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/joined_job.ipp>
#endif
