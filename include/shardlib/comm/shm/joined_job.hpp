#pragma once

#include <shardlib/comm/shm/process_job.hpp>
#include <shardlib/comm/shm/transport.hpp>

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
    auto const deadline = Clock::now() + settings.timeout;
    auto const retry = [&](int peer, auto attempt) {
      while (!attempt()) {
        if (Clock::now() < deadline) continue;
        throw TimeoutError("rank ", peer, " arrived, but shared no memory with rank ", rank, " in ",
                           describe_seconds(settings.timeout),
                           ". See its output, and run all ranks as one user.");
      }
    };
    if (rank != 0) {
      DescriptorSocket socket{concat(name, "-board-", rank)};
      Descriptor file;
      retry(0, [&] { return bool{file = socket.receive(watch_interval)}; });
      return file;
    }
    Descriptor file = create_memory_file(sizeof(Board));
    for (int peer = 1; peer < settings.ranks; ++peer) {
      retry(peer, [&] {
        if (DescriptorSocket::send(concat(name, "-board-", peer), file)) return true;
        ::poll(nullptr, 0, 2);
        return false;
      });
    }
    return file;
  }

  Outside outside_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

/// Collective. The transport of processes on one host that have agreed on a `random_job_name`.
inline std::shared_ptr<Transport> join_on_host(std::string const& name, int rank,
                                               JobSettings const& settings,
                                               JoinedJob::Outside outside = {}) {
  return ShmTransport::world(std::make_shared<JoinedJob>(name, rank, settings, std::move(outside)));
}

}  // namespace shardlib::detail
