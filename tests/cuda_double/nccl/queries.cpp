// The version, errors, and a communicator's properties.

#include <cstdio>

#include "cuda_double/nccl/communicator.hpp"

using namespace cuda_double;

namespace {

template <class T>
ncclResult_t reply(T* destination, T value) {
  if (destination == nullptr) return refuse(ncclInvalidArgument, "a result pointer is null");
  *destination = value;
  return ncclSuccess;
}

ncclResult_t property(char const* caller, ncclComm_t handle, int Communicator::* member,
                      int* result) {
  return nccl_call(caller, handle, [&](Process&, auto const& communicator) {
    return reply(result, (*communicator).*member);
  });
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  return nccl_call("ncclGetVersion", [&](Process&) { return reply(version, nccl().version); });
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* count) {
  return property("ncclCommCount", handle, &Communicator::ranks, count);
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  return property("ncclCommUserRank", handle, &Communicator::rank, rank);
}

ncclResult_t ncclCommCuDevice(ncclComm_t handle, int* device) {
  return property("ncclCommCuDevice", handle, &Communicator::device, device);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  Call const call;
  auto const communicator = nccl().communicators.find(handle);
  if (!communicator) return refuse_handle("ncclCommGetAsyncError");
  return reply(state, communicator->poll(*call));
}

char const* ncclGetLastError(ncclComm_t) {
  Call const call;
  static char text[1024];  // Like NCCL's, the pointer stays valid while the text changes.
  std::snprintf(text, sizeof text, "%s", nccl().last_error.c_str());
  return text;
}

char const* ncclGetErrorString(ncclResult_t result) {
  // clang-format off
  switch (result) {
    case ncclSuccess:            return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError:        return "unhandled system error";
    case ncclInternalError:      return "internal error";
    case ncclInvalidArgument:    return "invalid argument";
    case ncclInvalidUsage:       return "invalid usage";
    case ncclRemoteError:        return "remote process or network failed";
    case ncclInProgress:         return "in progress";
    default:                     return "unknown result";
  }
  // clang-format on
}
