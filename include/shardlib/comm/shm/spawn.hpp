#pragma once

#include <shardlib/comm/shm/job.hpp>

#include <memory>

// Starts the ranks of a job, waits for them all, and throws the first failure.

namespace shardlib::detail {

using RankBody = Callback<void(std::shared_ptr<Job> const&)>;

/// Runs one rank to its end, and says whether it ended well. `job` is kept until after the report,
/// so that peers never take a rank that threw for one that died.
template <class MakeJob>
bool run_rank(Board& board, int rank, std::shared_ptr<Job>& job, MakeJob make_job,
              RankBody body) noexcept {
  try {
    job = make_job();
    body(job);
    board.life(rank).raise_to(Board::finished);
    return true;
  } catch (...) {
    board.report(Failure::current().on_rank(rank));
    return false;
  }
}

void spawn_threads(JobSettings const& settings, RankBody body);

void spawn_processes(JobSettings const& settings, RankBody body);

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/spawn.ipp>
#endif
