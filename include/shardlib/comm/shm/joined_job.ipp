#pragma once

#include <shardlib/comm/shm/joined_job.hpp>
#include <shardlib/comm/shm/transport.hpp>

#include <algorithm>
#include <exception>
#include <numeric>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// A job of processes that something else started. With no parent to report how a rank ended, each
/// does so itself when its last group goes.
class JoinedJob final : public ProcessJob {
 public:
  JoinedJob(std::string const& name, int rank, JobSettings const& settings, OuterJobPoll outside)
      : ProcessJob{shared_board(name, rank, settings), name, rank, settings},
        outside_{std::move(outside)} {}

  ~JoinedJob() override {
    ignoring_errors([&] { look_outside(); });
    if (std::uncaught_exceptions() > exceptions_at_start_) {
      board().report({ErrorKind::rank_failed, concat("rank ", rank(), " failed. See its output.")});
    }
    board().life(rank()).raise_to(Board::finished);
  }

 private:
  void look_outside() const override {
    if (auto const failure = outside_ ? outside_() : std::nullopt) board().report(*failure);
  }

  /// Rank 0 makes the file, and hands it to the others, which have just met it.
  static Descriptor shared_board(std::string const& name, int rank, JobSettings const& settings) {
    if (settings.ranks > Board::max_ranks) {
      throw UsageError("one host cannot take ", settings.ranks, " ranks. Use up to ",
                       Board::max_ranks, '.');
    }
    // Every rank was there a moment ago, so one that takes this long has died. It holds no lock
    // yet whose release would show that.
    auto const patience =
        std::min(settings.timeout, std::chrono::milliseconds{3000 + 50 * settings.ranks});
    return rank == 0 ? hand_out(name, settings.ranks, patience)
                     : take(name, rank, patience + patience / 4);
  }

  static Failure vanished(int rank) {
    return {ErrorKind::rank_failed,
            concat("rank ", rank,
                   " arrived, but was gone before it had shared memory. See its "
                   "output, and run all ranks as one user.")};
  }

  static Descriptor hand_out(std::string const& name, int ranks,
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

  static Descriptor take(std::string const& name, int rank, std::chrono::milliseconds patience) {
    DescriptorSocket socket{concat(name, "-board-", rank)};
    for (auto const deadline = Clock::now() + patience; Clock::now() < deadline;) {
      if (Descriptor file = socket.receive(watch_interval)) return file;
    }
    vanished(0).raise();
  }

  OuterJobPoll outside_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

SHARDLIB_BODY std::shared_ptr<Transport> join_on_host(std::string const& name, int rank,
                                                      JobSettings const& settings,
                                                      OuterJobPoll outside) {
  return ShmTransport::world(std::make_shared<JoinedJob>(name, rank, settings, std::move(outside)));
}

}  // namespace shardlib::detail
