#include "cuda_double/runtime/entry.hpp"

using namespace cuda_double;

namespace {

struct Description {
  cudaError_t error;
  char const* name;
  char const* text;
};

constexpr Description descriptions[] = {
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInvalidMemcpyDirection, "cudaErrorInvalidMemcpyDirection", "invalid copy direction"},
    {cudaErrorInsufficientDriver, "cudaErrorInsufficientDriver", "the driver is too old"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no CUDA device was found"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
    {cudaErrorIllegalAddress, "cudaErrorIllegalAddress", "illegal memory access"},
};

Description describe(cudaError_t error) {
  for (Description const& description : descriptions) {
    if (description.error == error) return description;
  }
  return {error, "unrecognized error code", "unrecognized error code"};
}

}  // namespace

cudaError_t& cuda_double::last_runtime_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t cudaPeekAtLastError() {
  Call const call;
  return call->memory.faulted() ? cudaErrorIllegalAddress : last_runtime_error();
}

cudaError_t cudaGetLastError() {
  cudaError_t const error = cudaPeekAtLastError();
  last_runtime_error() = cudaSuccess;
  return error;
}

char const* cudaGetErrorName(cudaError_t error) { return describe(error).name; }

char const* cudaGetErrorString(cudaError_t error) { return describe(error).text; }
