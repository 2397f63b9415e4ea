// NCCL's allocator, and buffer registration.

#include "cuda_double/nccl/communicator.hpp"

using namespace cuda_double;

ncclResult_t ncclMemAlloc(void** data, std::size_t bytes) {
  return nccl_call("ncclMemAlloc", [&](Process& process) {
    if (data == nullptr) return refuse(ncclInvalidArgument, "ncclMemAlloc was given no pointer");
    *data = nullptr;
    if (process.device_count <= 0) return refuse(ncclUnhandledCudaError, "there is no device");
    if (bytes == 0) return ncclSuccess;
    Block const* const block =
        process.memory.allocate(bytes, Block::Origin::nccl, current_device());
    if (block == nullptr) return refuse(ncclUnhandledCudaError, "ncclMemAlloc: out of memory");
    ++process.counters.allocations;
    *data = block->data;
    return ncclSuccess;
  });
}

// Unlike cudaFree, this unmaps without a promise to wait for the streams.
ncclResult_t ncclMemFree(void* data) {
  return nccl_call("ncclMemFree", [&](Process& process) {
    if (data == nullptr) return ncclSuccess;
    Block* const block = process.memory.find(data);
    if (block == nullptr || block->data != data || block->origin != Block::Origin::nccl) {
      return refuse(ncclUnhandledCudaError, concat(data, " did not come from ncclMemAlloc"));
    }
    process.memory.disown(*block);
    process.memory.release(*block);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommRegister(ncclComm_t handle, void* data, std::size_t bytes,
                              void** registration) {
  return nccl_call("ncclCommRegister", [&](Process& process) {
    auto const communicator = nccl().communicators.find(handle);
    if (!communicator) return refuse_handle("ncclCommRegister");
    Block const* const block = process.memory.find(data, bytes);
    if (registration == nullptr || block == nullptr || !block->on_device()) {
      return refuse(ncclInvalidArgument, "ncclCommRegister needs device memory and a handle");
    }
    *registration = reinterpret_cast<void*>(++nccl().registrations_made);
    communicator->registrations.insert(*registration);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t handle, void* registration) {
  return nccl_call("ncclCommDeregister", [&](Process&) {
    auto const communicator = nccl().communicators.find(handle);
    if (!communicator) return refuse_handle("ncclCommDeregister");
    if (registration != nullptr && communicator->registrations.erase(registration) == 0) {
      return refuse(ncclInvalidUsage, "ncclCommDeregister was given an unknown registration");
    }
    return ncclSuccess;
  });
}
