#pragma once

#include <shardlib/comm/shm/joined_job.hpp>
#include <shardlib/comm/shm/transport.hpp>

#include <algorithm>
#include <vector>

namespace shardlib::detail {

SHARDLIB_BODY JoinedJob::~JoinedJob() {
  ignoring_errors([&] { look_outside(); });
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    board().report({ErrorKind::rank_failed, concat("rank ", rank(), " failed. See its output.")});
  }
  board().life(rank()).raise_to(Board::finished);
}

SHARDLIB_BODY void JoinedJob::look_outside() const {
  if (auto const failure = outside_ ? outside_() : std::nullopt) board().report(*failure);
}

SHARDLIB_BODY Descriptor JoinedJob::shared_board(std::string const& name, int rank,
                                                 JobSettings const& settings) {
  if (settings.ranks > Board::max_ranks) {
    throw UsageError("one host cannot take ", settings.ranks, " ranks. Use up to ",
                     Board::max_ranks, '.');
  }
  // Each was there a moment ago, so one that takes this long has died, and has no lock yet to
  // show it.
  auto const patience =
      std::min(settings.timeout, std::chrono::milliseconds{3000 + 50 * settings.ranks});
  return rank == 0 ? hand_out(name, settings.ranks, patience)
                   : take(name, rank, patience + patience / 4);
}

SHARDLIB_BODY Failure JoinedJob::vanished(int rank) {
  return {ErrorKind::rank_failed,
          concat("rank ", rank,
                 " arrived, but was gone before it had shared memory. See its "
                 "output, and run all ranks as one user.")};
}

SHARDLIB_BODY Descriptor JoinedJob::hand_out(std::string const& name, int ranks,
                                             std::chrono::milliseconds patience) {
  Descriptor file = create_memory_file(sizeof(Board));
  std::vector<int> waiting(static_cast<std::size_t>(ranks - 1));
  std::iota(waiting.begin(), waiting.end(), 1);
  for (auto const deadline = Clock::now() + patience;; ::poll(nullptr, 0, 2)) {
    std::erase_if(waiting, [&](int peer) {
      return DescriptorSocket::send(concat(name, "-board-", peer), file);
    });
    if (waiting.empty()) return file;
    if (Clock::now() < deadline) continue;
    reinterpret_cast<Board*>(Mapping{sizeof(Board), file}.data())
        ->report(vanished(waiting.front()));
    vanished(waiting.front()).raise();
  }
}

SHARDLIB_BODY Descriptor JoinedJob::take(std::string const& name, int rank,
                                         std::chrono::milliseconds patience) {
  DescriptorSocket socket{concat(name, "-board-", rank)};
  for (auto const deadline = Clock::now() + patience; Clock::now() < deadline;) {
    if (Descriptor file = socket.receive(watch_interval)) return file;
  }
  vanished(0).raise();
}

SHARDLIB_BODY std::shared_ptr<Transport> join_on_host(std::string const& name, int rank,
                                                      JobSettings const& settings,
                                                      JoinedJob::Outside outside) {
  return ShmTransport::world(std::make_shared<JoinedJob>(name, rank, settings, std::move(outside)));
}

}  // namespace shardlib::detail
