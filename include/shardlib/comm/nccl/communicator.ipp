#pragma once

#include <shardlib/comm/nccl/communicator.hpp>

namespace shardlib::detail {

SHARDLIB_BODY NcclCommunicator::~NcclCommunicator() {
  if (!job_->has_failed() && std::uncaught_exceptions() == exceptions_at_start_) {
    Cuda::on_device(job_->device(), [this] { close(); });
  } else if (entry_.borrowed_from != nullptr) {
    job_->forget(entry_);
  }
}

SHARDLIB_BODY void NcclCommunicator::init(ncclUniqueId const& id, int rank, int ranks) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = job_->options().blocking ? 1 : 0;
  run("ncclCommInitRankConfig", host_call("the start of NCCL"), [&](ncclComm_t /*none*/) {
    return ncclCommInitRankConfig(&entry_.handle, ranks, id, rank, &config);
  });
}

SHARDLIB_BODY void NcclCommunicator::split_from(NcclCommunicator& parent, int color, int key) {
  parent.run("ncclCommSplit", {.operation = Operation::split}, [&](ncclComm_t handle) {
    return ncclCommSplit(handle, color, key, &entry_.handle, nullptr);
  });
  run("ncclCommSplit", {.operation = Operation::split}, [](ncclComm_t) { return ncclSuccess; });
}

SHARDLIB_BODY void NcclCommunicator::borrow(ncclComm_t& handle) {
  entry_ = {handle, &handle};
  run("ncclCommGetAsyncError", host_call("the caller's last NCCL call"),
      [](ncclComm_t) { return ncclSuccess; });
}

SHARDLIB_BODY Allocation NcclCommunicator::allocate_registered(std::size_t bytes,
                                                               Call const& call) {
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

SHARDLIB_BODY void NcclCommunicator::free_retired() {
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

SHARDLIB_BODY void NcclCommunicator::retire(std::shared_ptr<Registered> const& buffer) {
  auto const lock = job_->attend();
  Cuda::on_device(job_->device(), [&] { buffer->unused.record(job_->resources()->stream()); });
  retired_.push_back(buffer);
}

SHARDLIB_BODY void NcclCommunicator::close() {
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

}  // namespace shardlib::detail
