#include <algorithm>
#include <cstdio>
#include <utility>

#include "cuda_double/nccl/communicator.hpp"

namespace cuda_double {
namespace {

Marks all_awaited_by_peers() {
  Marks marks;
  for (auto const& [handle, communicator] : nccl().communicators) {
    marks.push_back(communicator->awaited_by_peers());
  }
  return marks;
}

}  // namespace

Nccl& nccl() {
  static auto* const state = [] {
    Call const call;
    call->scheduler.awaited_by_peers = all_awaited_by_peers;
    return new Nccl;
  }();
  return *state;
}

ncclResult_t refuse(ncclResult_t error, std::string const& message) {
  report(message);
  nccl().last_error = message;
  return error;
}

ncclResult_t refuse_handle(char const* caller) {
  return refuse(ncclInvalidArgument, concat(caller, " was given a null or destroyed communicator"));
}

ncclResult_t injected_failure(char const* caller) {
  Nccl& state = nccl();
  if (state.calls_until_failure == 0) return ncclSuccess;
  if (--state.calls_until_failure != 0) return ncclSuccess;
  state.last_error = concat("injected failure in ", caller);
  return state.injected_error;
}

ncclResult_t Communicator::start(Process& process, Job job, char const* caller) {
  job_ = std::move(job);
  if (!blocking) {
    polls_before_job_ = 1 + process.host_dice() % 3;
    return ncclInProgress;
  }
  process.block_until([&] { return try_job(process) != ncclInProgress; }, caller);
  return error();
}

ncclResult_t Communicator::poll(Process& process) {
  if (polls_before_job_ == 0 || error() != ncclSuccess) return try_job(process);
  --polls_before_job_;
  return ncclInProgress;
}

ncclResult_t Communicator::try_job(Process& process) {
  if (error() != ncclSuccess || !job_) return error();
  ncclResult_t const result = job_();
  if (result == ncclInProgress) {
    process.scheduler.serve_peers();  // They may need that before they can join this job.
    return result;
  }
  job_ = nullptr;
  return fail(result);
}

ncclResult_t Communicator::error() {
  if (error_ == ncclSuccess && fabric && fabric->mismatch_ready) {
    error_ = ncclInvalidUsage;
    nccl().last_error = fabric->mismatch.data();
  }
  return error_;
}

ncclResult_t Communicator::fail(ncclResult_t cause) {
  if (error_ == ncclSuccess) error_ = cause;
  return cause;
}

void Communicator::fail_everywhere(std::string const& message) {
  fail(refuse(ncclInvalidUsage, message));
  if (fabric->mismatch_claimed.exchange(true)) return;
  std::snprintf(fabric->mismatch.data(), fabric->mismatch.size(), "%s", message.c_str());
  fabric->mismatch_ready = true;
}

ncclResult_t Communicator::require_ready(char const* caller) {
  if (error() != ncclSuccess || !job_) return error();
  return fail(refuse(ncclInvalidArgument,
                     concat(caller,
                            " came while the previous call was still in progress; poll "
                            "ncclCommGetAsyncError until it gives ncclSuccess")));
}

void Communicator::abort() {
  aborted_ = true;
  fail(ncclInternalError);  // Releases a thread that is blocked in `start`.
  job_ = nullptr;
}

void Communicator::track(Mark const& end) {
  while (!in_flight_.empty() && in_flight_.front().reached()) in_flight_.pop_front();
  in_flight_.push_back(end);
}

Mark Communicator::awaited_by_peers() const {
  auto const oldest = std::ranges::find_if_not(in_flight_, &Mark::reached);
  if (oldest == in_flight_.end()) return {};
  bool awaited = in_mid_exchange;
  for (int peer = 0; peer < ranks; ++peer) {
    Channel const& out = fabric->channel(rank, peer);
    Channel const& in = fabric->channel(peer, rank);
    awaited = awaited || out.receives_begun > out.sends_begun || in.sends_begun > in.receives_begun;
  }
  return awaited ? *oldest : Mark{};
}

}  // namespace cuda_double
