#pragma once

#include <shardlib/comm/shm/descriptor_socket.hpp>
#include <shardlib/comm/shm/job.hpp>

#include <fcntl.h>
#include <sys/random.h>

#include <array>
#include <memory>
#include <string>
#include <utility>

namespace shardlib::detail {

/// A name that no other job has or can guess.
inline std::string random_job_name() {
  std::array<std::uint64_t, 2> words{};
  if (::getentropy(words.data(), sizeof(words)) != 0) {
    throw SystemError("cannot name the job: getentropy failed: ", errno_text(), '.');
  }
  return concat("shardlib-", words[0], '-', words[1]);
}

/// A job whose ranks are processes on one host.
///
/// Each rank holds a lock on its own byte of the board's file, which the kernel drops when the
/// process ends. That shows who lives across pid namespaces and in sandboxes without pidfd, and
/// unlike an open socket it is not kept up by a child that the rank has forked.
class ProcessJob : public Job {
 public:
  ProcessJob(Descriptor board_file, std::string name, int rank, JobSettings const& settings)
      : Job{std::make_shared<Mapping>(sizeof(Board), board_file), rank, settings},
        board_file_{std::move(board_file)},
        name_{std::move(name)},
        socket_{socket_name(rank)} {
    if (auto lock = lock_of(rank); ::fcntl(board_file_.get(), F_SETLK, &lock) != 0) {
      throw SystemError("cannot take the place of rank ", rank, ": ", errno_text(), '.');
    }
  }

  std::shared_ptr<Mapping> share(std::size_t bytes, std::span<int const> members,
                                 Call const& call) override {
    if (rank() != members.front()) {
      Descriptor file;
      retry(members.front(), call, [&] { return bool{file = socket_.receive(watch_interval)}; });
      return std::make_shared<Mapping>(bytes, file);
    }
    Descriptor const file = create_memory_file(bytes);
    for (int const member : members.subspan(1)) {
      retry(member, call, [&] {
        if (DescriptorSocket::send(socket_name(member), file)) return true;
        ::poll(nullptr, 0, static_cast<int>(watch_interval.count()));
        return false;
      });
    }
    return std::make_shared<Mapping>(bytes, file);
  }

 private:
  [[nodiscard]] std::string socket_name(int of) const { return concat(name_, '-', of); }

  static struct flock lock_of(int rank) {
    struct flock lock{};
    lock.l_type = F_WRLCK;
    lock.l_whence = SEEK_SET;
    lock.l_start = rank;
    lock.l_len = 1;
    return lock;
  }

  [[nodiscard]] bool is_alive(int peer) const override {
    auto lock = lock_of(peer);
    return peer == rank() || ::fcntl(board_file_.get(), F_GETLK, &lock) != 0 ||
           lock.l_type != F_UNLCK;
  }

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
