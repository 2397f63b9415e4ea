#pragma once

#include <shardlib/comm/nccl/job.hpp>

#include <nccl.h>

#include <exception>
#include <memory>
#include <utility>
#include <vector>

namespace shardlib::detail {

/// The lifetime of one communicator and of the buffers that are registered with it.
class NcclCommunicator : public std::enable_shared_from_this<NcclCommunicator> {
 public:
  /// It has no handle until `init`, `split_from` or `borrow`.
  explicit NcclCommunicator(std::shared_ptr<NcclJob> job)
      : job_{std::move(job)}, entry_{job_->open()} {}
  NcclCommunicator(NcclCommunicator const&) = delete;
  NcclCommunicator& operator=(NcclCommunicator const&) = delete;

  /// After a failure nothing is freed, since NCCL may not have let go of it. While an exception
  /// unwinds nothing is waited for, and the job aborts the communicator when it ends.
  ~NcclCommunicator();

  /// Non-blocking unless the options say otherwise, because only such a communicator can be aborted
  /// safely.
  void init(ncclUniqueId const& id, int rank, int ranks);

  /// The parent is the one that is busy until the split ends.
  void split_from(NcclCommunicator& parent, int color, int key);
  void borrow(ncclComm_t& handle);

  [[nodiscard]] std::shared_ptr<NcclJob> const& job() const { return job_; }

  /// Calls `invoke(ncclComm_t)`, which is NCCL's `function`. See `NcclJob::run`.
  template <class Invoke>
  void run(char const* function, Call const& call, Invoke invoke) {
    job_->run(function, entry_.handle, call, [&] { return invoke(entry_.handle); });
  }

  /// Memory that NCCL can move without staging, or null if it has none to give.
  Allocation allocate_registered(std::size_t bytes, Call const& call);

  /// Frees the buffers that were let go, if their stream has got that far.
  void free_retired();

 private:
  struct Registered {
    void* data = nullptr;
    void* registration = nullptr;
    Cuda::Event unused;
  };

  /// `ncclMemFree` follows no stream, so the free is put off rather than waited for.
  void retire(std::shared_ptr<Registered> const& buffer);
  void close();

  std::shared_ptr<NcclJob> job_;
  NcclJob::Communicator& entry_;
  std::vector<std::shared_ptr<Registered>> retired_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace shardlib::detail

#ifndef SHARDLIB_COMPILED
#include <shardlib/comm/nccl/communicator.ipp>
#endif
