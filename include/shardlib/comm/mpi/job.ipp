#pragma once

#include <shardlib/comm/mpi/job.hpp>

#include <array>

namespace shardlib::detail {

SHARDLIB_BODY MpiJob::MpiJob(MpiOptions const& options) : options_{options} {
  require_timeout(options.timeout);
  if (options.max_message_bytes < 1 || options.max_message_bytes > std::size_t{1} << 30) {
    throw UsageError("max_message_bytes is ", options.max_message_bytes, ". Use 1 to 2^30.");
  }
  if (is_running()) learn_of_library();
}

SHARDLIB_BODY void MpiJob::start_library() {
  if (is_running()) return;
  int has_ended = 0;
  MPI_Finalized(&has_ended);
  if (has_ended != 0) throw UsageError("MPI has been finalised. Make groups before that.");
  int provided = 0;
  run("MPI_Init_thread", host_call("the start of MPI"),
      [&] { return MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided); });
  learn_of_library();
  static std::chrono::milliseconds const timeout = options_.timeout;
  // The peers of a rank that failed may never get there, and its exit makes the launcher end
  // them.
  auto const finalise = [](int status, void* /*unused*/) {
    if (status != 0 || !is_running() || is_abandoned()) return;
    Watchdog watchdog;
    watchdog.set_rank(world_rank());
    watchdog.guard("MPI_Finalize", host_call("the end of the program"), timeout, MPI_Finalize);
  };
  ::on_exit(finalise, nullptr);
}

SHARDLIB_BODY bool MpiJob::is_running() {
  int has_begun = 0;
  int has_ended = 0;
  MPI_Initialized(&has_begun);
  MPI_Finalized(&has_ended);
  return has_begun != 0 && has_ended == 0;
}

SHARDLIB_BODY bool MpiJob::allows_this_thread() const {
  int is_allowed = 1;
  if (thread_level_ < MPI_THREAD_SERIALIZED) MPI_Is_thread_main(&is_allowed);
  return is_allowed != 0;
}

SHARDLIB_BODY void MpiJob::wait(Call const& call) {
  raise_if_failed();
  auto const began = Clock::now();
  while (!watchdog_.guard("MPI_Test", call, options_.timeout + Watchdog::grace,
                          [&] { return poll(); })) {
    auto const waited = Clock::now() - began;
    if (waited > options_.timeout) {
      fail({ErrorKind::timeout,
            concat("waited ", describe_seconds(options_.timeout), " in ", call,
                   " over MPI. A rank has stopped, lost its link or made another call: check the "
                   "other ranks and the network, set check_calls, or raise the timeout.")});
    }
    // Transfers advance only while this polls, so it sleeps only once it is plainly just waiting.
    pause_between_polls(waited >= std::chrono::milliseconds{200});
  }
  check(std::exchange(status_, MPI_SUCCESS), "a transfer", call);
  if (!shortfall_) return;
  fail({ErrorKind::mismatch,
        concat("ranks disagree in ", call, ": a message of ", shortfall_->first,
               " bytes came where ", shortfall_->second,
               " were expected. Every rank must make the same calls, with matching counts.")});
}

SHARDLIB_BODY void MpiJob::fail(Failure const& failure) {
  failure_ = failure;
  watchdog_.print_history_after(failure);
  if (!requests_.empty()) {
    is_abandoned() = true;
    give_up_at_ = Clock::now() + Watchdog::grace;
    immortal_ = shared_from_this();
  }
  failure.raise();
}

SHARDLIB_BODY int MpiJob::world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

SHARDLIB_BODY void MpiJob::learn_of_library() {
  watchdog_.set_rank(world_rank());
  MPI_Query_thread(&thread_level_);
}

SHARDLIB_BODY void MpiJob::require_allowed_thread() const {
  if (allows_this_thread()) return;
  throw UsageError(
      "MPI was initialised for one thread, and this is another. Call MPI_Init_thread with "
      "MPI_THREAD_SERIALIZED, or use the group on that thread.");
}

SHARDLIB_BODY bool MpiJob::poll() {
  while (!requests_.empty()) {
    int is_done = 0;
    MPI_Status result;
    status_ = MPI_Test(&requests_.back().handle, &is_done, &result);
    if (status_ != MPI_SUCCESS) return true;
    if (is_done == 0) return false;
    if (int const expected = requests_.back().expected_bytes; expected > 0) {
      int arrived = 0;
      MPI_Get_count(&result, MPI_BYTE, &arrived);
      if (arrived != expected) shortfall_ = {arrived, expected};
    }
    requests_.pop_back();
  }
  return true;
}

SHARDLIB_BODY void MpiJob::check(int status, char const* function, Call const& call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail({ErrorKind::transport, concat("MPI failed in ", function, " for ", call, ": ", text.data(),
                                     ". Look for a rank that failed first, or set check_calls.")});
}

}  // namespace shardlib::detail
