#pragma once

#include <nccl.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "cuda_double/engine/process.hpp"
#include "cuda_double/nccl/fabric.hpp"

namespace cuda_double {

/// What NCCL would do on a thread of its own. It is retried while it returns `ncclInProgress`.
using Job = std::function<ncclResult_t()>;

class Communicator {
 public:
  /// Runs `job` to its end if this communicator blocks. Otherwise leaves it to `poll`, which lets
  /// a few calls pass first, and returns `ncclInProgress`.
  ncclResult_t start(Process& process, Job job, char const* caller);
  ncclResult_t poll(Process& process);

  /// The lasting error, if there is one. A failed communicator hangs until it is aborted.
  ncclResult_t error();
  ncclResult_t fail(ncclResult_t cause);
  /// Fails every rank of the communicator.
  void fail_everywhere(std::string const& message);

  /// Refuses a communicator that has failed, or whose previous call is still in progress.
  ncclResult_t require_ready(char const* caller);

  void abort();
  [[nodiscard]] bool aborted() const { return aborted_; }

  void track(Mark const& end);
  [[nodiscard]] Marks unfinished() const { return {in_flight_.begin(), in_flight_.end()}; }
  [[nodiscard]] Mark latest() const { return in_flight_.empty() ? Mark{} : in_flight_.back(); }
  /// The operation that a peer is waiting for, or else a mark that is already reached.
  [[nodiscard]] Mark awaited_by_peers() const;

  std::shared_ptr<Fabric> fabric;
  int rank = 0;
  int ranks = 0;
  int device = 0;
  bool blocking = true;
  bool connected = false;  ///< It has been given its first operation.
  bool in_mid_exchange = false;
  bool finalized = false;
  std::uint64_t splits = 0;
  std::set<void*> registrations;

 private:
  ncclResult_t try_job(Process& process);

  Job job_;
  std::uint64_t polls_before_job_ = 0;
  ncclResult_t error_ = ncclSuccess;
  bool aborted_ = false;
  std::deque<Mark> in_flight_;
};

/// NCCL's state in this process. Use it only during a `Call`.
struct Nccl {
  Handles<ncclComm_t, Communicator> communicators;
  std::map<int, std::shared_ptr<Fabric>> unjoined;  ///< Keeps the fabrics of new ids alive.
  std::uintptr_t registrations_made = 0;
  std::string last_error;
  std::function<double(std::size_t)> cost;
  int version = NCCL_VERSION_CODE;
  bool stalled = false;
  int calls_until_failure = 0;
  ncclResult_t injected_error = ncclSuccess;
};

Nccl& nccl();

/// Prints `message`, keeps it for `ncclGetLastError`, and returns `error`.
ncclResult_t refuse(ncclResult_t error, std::string const& message);

/// Counts one call towards `fail_nccl_call`, and returns the error that is due.
ncclResult_t injected_failure(char const* caller);

/// Runs the body of an NCCL function.
template <class Body>
ncclResult_t nccl_call(char const* caller, Body body) {
  Call const call;
  ncclResult_t const injected = injected_failure(caller);
  return injected != ncclSuccess ? injected : body(*call);
}

ncclResult_t refuse_handle(char const* caller);

/// The same, for a function that needs a communicator that is ready.
template <class Body>
ncclResult_t nccl_call(char const* caller, ncclComm_t handle, Body body) {
  return nccl_call(caller, [&](Process& process) {
    auto const communicator = nccl().communicators.find(handle);
    if (!communicator) return refuse_handle(caller);
    ncclResult_t const state = communicator->require_ready(caller);
    return state != ncclSuccess ? state : body(process, communicator);
  });
}

}  // namespace cuda_double
