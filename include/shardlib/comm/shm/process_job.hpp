#pragma once

#include <shardlib/comm/shm/descriptor_socket.hpp>
#include <shardlib/comm/shm/job.hpp>

#include <fcntl.h>

#include <memory>
#include <span>
#include <string>

namespace shardlib::detail {

/// A name that no other job has or can guess.
std::string random_job_name();

/// A job whose ranks are processes on one host.
///
/// Each rank holds a lock on its own byte of the board's file, which the kernel drops when the
/// process ends. That shows who lives across pid namespaces and in sandboxes without pidfd, and
/// unlike an open socket it is not kept up by a child that the rank has forked.
class ProcessJob : public Job {
 public:
  ProcessJob(Descriptor board_file, std::string name, int rank, JobSettings const& settings);
  SHARDLIB_BODY std::shared_ptr<Mapping> share(std::size_t bytes, std::span<int const> members,
                                               Call const& call) override;

 private:
  [[nodiscard]] std::string socket_name(int of) const;
  static struct flock lock_of(int rank);
  [[nodiscard]] SHARDLIB_BODY bool is_alive(int peer) const override;

  template <class Attempt>
  void retry(int peer, Call const& call, Attempt attempt) {
    auto const began = Clock::now();
    for (auto looked = began; !attempt();) {
      if (Clock::now() - looked < watch_interval) continue;
      looked = Clock::now();
      // A peer that has ended may have sent first, so only the deadline makes it absent.
      bool const overdue = looked - began >= settings().timeout;
      watch(began, {call, [&](int other) { return other == peer && overdue; }});
    }
  }

  Descriptor board_file_;
  std::string name_;
  DescriptorSocket socket_;
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/shm/process_job.ipp>
#endif
