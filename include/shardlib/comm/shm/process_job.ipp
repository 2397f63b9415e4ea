#pragma once

#include <shardlib/comm/shm/process_job.hpp>

#include <array>
#include <utility>

namespace shardlib::detail {

SHARDLIB_BODY std::string random_job_name() {
  std::array<std::uint64_t, 2> words{};
  if (::getentropy(words.data(), sizeof(words)) != 0) {
    throw SystemError("cannot name the job: getentropy failed: ", errno_text(), '.');
  }
  return concat("shardlib-", words[0], '-', words[1]);
}

SHARDLIB_BODY ProcessJob::ProcessJob(Descriptor board_file, std::string name, int rank,
                                     JobSettings const& settings)
    : Job{std::make_shared<Mapping>(sizeof(Board), board_file), rank, settings},
      board_file_{std::move(board_file)},
      name_{std::move(name)},
      socket_{socket_name(rank)} {
  if (auto lock = lock_of(rank); ::fcntl(board_file_.get(), F_SETLK, &lock) != 0) {
    throw SystemError("cannot take the place of rank ", rank, ": ", errno_text(), '.');
  }
}

SHARDLIB_BODY std::shared_ptr<Mapping> ProcessJob::share(std::size_t bytes,
                                                         std::span<int const> members,
                                                         Call const& call) {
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

SHARDLIB_BODY std::string ProcessJob::socket_name(int of) const { return concat(name_, '-', of); }

SHARDLIB_BODY struct flock ProcessJob::lock_of(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

SHARDLIB_BODY bool ProcessJob::is_alive(int peer) const {
  auto lock = lock_of(peer);
  return peer == rank() || ::fcntl(board_file_.get(), F_GETLK, &lock) != 0 ||
         lock.l_type != F_UNLCK;
}

}  // namespace shardlib::detail
