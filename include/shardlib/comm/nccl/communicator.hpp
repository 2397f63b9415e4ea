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
  ~NcclCommunicator() {
    if (!job_->has_failed() && std::uncaught_exceptions() == exceptions_at_start_) {
      Cuda::on_device(job_->device(), [this] { close(); });
    } else if (entry_.borrowed_from != nullptr) {
      job_->forget(entry_);
    }
  }

  /// Makes the communicator non-blocking unless the options say otherwise, because only that kind
  /// can be aborted safely.
  void init(ncclUniqueId const& id, int rank, int ranks) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = job_->options().blocking ? 1 : 0;
    run("ncclCommInitRankConfig", host_call("the start of NCCL"), [&](ncclComm_t /*none*/) {
      return ncclCommInitRankConfig(&entry_.handle, ranks, id, rank, &config);
    });
  }

  /// Waits on the parent first, because NCCL marks that one as busy until the split ends.
  void split_from(NcclCommunicator& parent, int color, int key) {
    parent.run("ncclCommSplit", {.operation = Operation::split}, [&](ncclComm_t handle) {
      return ncclCommSplit(handle, color, key, &entry_.handle, nullptr);
    });
    run("ncclCommSplit", {.operation = Operation::split}, [](ncclComm_t) { return ncclSuccess; });
  }

  void borrow(ncclComm_t& handle) {
    entry_ = {handle, &handle};
    run("ncclCommGetAsyncError", host_call("the caller's last NCCL call"),
        [](ncclComm_t) { return ncclSuccess; });
  }

  [[nodiscard]] std::shared_ptr<NcclJob> const& job() const { return job_; }

  /// Calls `invoke(ncclComm_t)`, which is NCCL's `function`. See `NcclJob::run`.
  template <class Invoke>
  void run(char const* function, Call const& call, Invoke invoke) {
    job_->run(function, entry_.handle, call, [&] { return invoke(entry_.handle); });
  }

  /// Memory that NCCL can move without staging, or null if it has none to give.
  Allocation allocate_registered(std::size_t bytes, Call const& call) {
    free_retired();
    auto buffer = std::make_shared<Registered>();
    if (ncclMemAlloc(&buffer->data, bytes) != ncclSuccess) {
      static_cast<void>(cudaGetLastError());
      job_->forget_last_error();
      return nullptr;
    }
    run("ncclCommRegister", call, [&](ncclComm_t handle) {
      return ncclCommRegister(handle, buffer->data, bytes, &buffer->registration);
    });
    return {buffer->data, [self = shared_from_this(), buffer](void* /*data*/) {
              ignoring_errors([&] { self->retire(buffer); });
            }};
  }

  /// Frees the buffers that were let go, if their stream has got that far.
  void free_retired() {
    auto const lock = job_->attend();
    for (std::size_t i = retired_.size(); i-- > 0;) {
      Registered const& buffer = *retired_[i];
      if (!buffer.unused.has_passed()) continue;
      run("ncclCommDeregister", host_call("the freeing of a buffer"), [&](ncclComm_t handle) {
        ncclResult_t const status = buffer.registration == nullptr
                                        ? ncclSuccess
                                        : ncclCommDeregister(handle, buffer.registration);
        return status == ncclSuccess ? ncclMemFree(buffer.data) : status;
      });
      retired_.erase(retired_.begin() + static_cast<std::ptrdiff_t>(i));
    }
  }

 private:
  struct Registered {
    void* data = nullptr;
    void* registration = nullptr;
    Cuda::Event unused;
  };

  /// `ncclMemFree` follows no stream, so the free is put off rather than waited for.
  void retire(std::shared_ptr<Registered> const& buffer) {
    auto const lock = job_->attend();
    Cuda::on_device(job_->device(), [&] { buffer->unused.record(job_->resources()->stream()); });
    retired_.push_back(buffer);
  }

  void close() {
    if (!retired_.empty()) job_->synchronize(job_->resources()->stream());
    free_retired();
    if (entry_.handle != nullptr && entry_.borrowed_from == nullptr) {
      Call const call = host_call("the end of a group");
      run("ncclCommFinalize", call, ncclCommFinalize);
      // Whatever it answers, the handle is gone, and must not be polled or aborted.
      run("ncclCommDestroy", call,
          [&](ncclComm_t) { return ncclCommDestroy(std::exchange(entry_.handle, nullptr)); });
    }
    job_->forget(entry_);
  }

  std::shared_ptr<NcclJob> job_;
  NcclJob::Communicator& entry_;
  std::vector<std::shared_ptr<Registered>> retired_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace shardlib::detail
