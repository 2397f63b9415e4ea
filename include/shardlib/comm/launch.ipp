#pragma once

#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/shm/process_job.hpp>
#include <shardlib/comm/shm/thread_job.hpp>
#include <shardlib/comm/shm/transport.hpp>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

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

[[noreturn]] inline void raise_first_failure(Board const& board) {
  board.failure().value_or(Failure{ErrorKind::rank_failed, "a rank died while failing."}).raise();
}

/// Like `spawn_processes`, it starts the ranks, waits for them all, and throws the first failure.
inline void spawn_threads(JobSettings const& settings, RankBody body) {
  auto const memory = std::make_shared<Mapping>(sizeof(Board));
  auto& board = *reinterpret_cast<Board*>(memory->data());
  auto const inboxes =
      std::make_shared<std::vector<ThreadJob::Inbox>>(static_cast<std::size_t>(settings.ranks));
  std::atomic<bool> failed = false;
  auto const run = [&](int rank) {
    std::shared_ptr<Job> job;
    auto const make = [&] { return std::make_shared<ThreadJob>(memory, rank, settings, inboxes); };
    if (!run_rank(board, rank, job, make, body)) failed = true;
  };
  std::vector<std::thread> threads;
  threads.reserve(inboxes->size());
  try {
    for (int rank = 0; rank < settings.ranks; ++rank) threads.emplace_back(run, rank);
  } catch (std::exception const& error) {
    failed = true;
    board.report({ErrorKind::system, concat("cannot start a thread for rank ", threads.size(), ": ",
                                            error.what(), ". Use fewer ranks.")});
  }
  for (std::thread& thread : threads) thread.join();
  if (failed || board.has_unseen_failure()) raise_first_failure(board);
}

/// How a rank ended without reporting, from its wait status.
inline Failure sudden_end(int rank, int status) {
  if (!WIFSIGNALED(status)) {
    return {ErrorKind::rank_failed,
            concat("rank ", rank, " exited with status ", WEXITSTATUS(status), " before its end.")};
  }
  int const signal = WTERMSIG(status);
  return {ErrorKind::rank_failed,
          concat("rank ", rank, " was killed by signal ", signal, " (", ::strsignal(signal), ").",
                 signal == SIGKILL ? " If nobody sent it, the host ran out of memory." : "")};
}

/// Reaps every child. Once one has failed, the rest have a moment to unwind and are then killed.
inline bool supervise(Board& board, std::vector<pid_t> children, bool failed) {
  constexpr std::chrono::seconds grace{2};
  auto last_healthy = Job::Clock::now();
  for (std::size_t running = children.size(); running > 0;) {
    if (!failed) last_healthy = Job::Clock::now();
    for (int rank = 0; rank < std::ssize(children); ++rank) {
      pid_t& child = children[static_cast<std::size_t>(rank)];
      if (child == 0) continue;
      int status = 0;
      if (::waitpid(child, &status, WNOHANG) == 0) {
        if (Job::Clock::now() - last_healthy > grace) ::kill(child, SIGKILL);
        continue;
      }
      child = 0;
      --running;
      if (status == 0 && board.life(rank).value() == Board::finished) continue;
      board.report(sudden_end(rank, status));
      failed = true;
    }
    if (running > 0) std::this_thread::sleep_for(std::chrono::milliseconds{5});
  }
  return !failed && !board.has_unseen_failure();
}

inline void spawn_processes(JobSettings const& settings, RankBody body) {
  Descriptor file = create_memory_file(sizeof(Board));
  Mapping const memory{sizeof(Board), file};
  auto& board = *reinterpret_cast<Board*>(memory.data());
  std::string const name = random_job_name();
  pid_t const parent = ::getpid();
  auto const become = [&](int rank) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(1);
    std::shared_ptr<Job> job;
    bool const ended_well = run_rank(
        board, rank, job,
        [&] { return std::make_shared<ProcessJob>(std::move(file), name, rank, settings); }, body);
    std::fflush(nullptr);
    ::_exit(ended_well ? 0 : 1);  // the caller's exit handlers are the parent's to run
  };

  std::fflush(nullptr);  // or each child would print what is buffered again
  std::vector<pid_t> children;
  children.reserve(static_cast<std::size_t>(settings.ranks));
  for (int rank = 0; rank < settings.ranks; ++rank) {
    pid_t const child = ::fork();
    if (child == 0) become(rank);
    if (child < 0) {
      board.report({ErrorKind::system, concat("cannot start a process for rank ", rank, ": ",
                                              errno_text(), ". Use fewer ranks.")});
      break;
    }
    children.push_back(child);
  }
  if (!supervise(board, children, std::ssize(children) < settings.ranks))
    raise_first_failure(board);
}

SHARDLIB_BODY void launch_on_host(int ranks, LaunchOptions const& options,
                                  Callback<void(Group<>&)> body) {
  if (ranks < 1 || ranks > Board::max_ranks) {
    throw UsageError("cannot launch ", ranks, " ranks. Use 1 to ", Board::max_ranks, '.');
  }
  require_timeout(options.timeout);
  JobSettings const settings{ranks, options.timeout, options.zero_copy, options.chunk_bytes};
  auto const run = [&](std::shared_ptr<Job> const& job) {
    Group<> world = group_on_host(ShmTransport::world(job), options.allocator);
    body(world);
  };
  if (options.ranks_as == RanksAs::threads) return spawn_threads(settings, run);
  spawn_processes(settings, run);
}

}  // namespace shardlib::detail
