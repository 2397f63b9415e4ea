#pragma once

#include <shardlib/comm/shm/process_job.hpp>
#include <shardlib/comm/transport.hpp>

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace shardlib::detail {

/// A job of processes that something else started. With no parent to report how a rank ended, each
/// does so itself when its last group goes.
class JoinedJob final : public ProcessJob {
 public:
  /// Lets a wider job make progress, and returns what has ended that, if anything has.
  using Outside = std::function<std::optional<Failure>()>;

  JoinedJob(std::string const& name, int rank, JobSettings const& settings, Outside outside)
      : ProcessJob{shared_board(name, rank, settings), name, rank, settings},
        outside_{std::move(outside)} {}

  SHARDLIB_BODY ~JoinedJob() override;

 private:
  SHARDLIB_BODY void look_outside() const override;

  /// Rank 0 makes the file, and hands it to the others, which have just met it.
  static Descriptor shared_board(std::string const& name, int rank, JobSettings const& settings);
  static Failure vanished(int rank);
  static Descriptor hand_out(std::string const& name, int ranks,
                             std::chrono::milliseconds patience);
  static Descriptor take(std::string const& name, int rank, std::chrono::milliseconds patience);

  Outside outside_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// Collective. The transport of processes on one host that have agreed on a `random_job_name`.
std::shared_ptr<Transport> join_on_host(std::string const& name, int rank,
                                        JobSettings const& settings,
                                        JoinedJob::Outside outside = {});

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/joined_job.ipp>
#endif
