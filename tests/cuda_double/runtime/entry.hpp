#pragma once

#include <cuda_runtime_api.h>

#include "cuda_double/engine/process.hpp"

namespace cuda_double {

/// What `cudaGetLastError` would return on this thread.
cudaError_t& last_runtime_error();

/// Runs the body of a runtime function, with the error handling that they all share.
template <class Body>
cudaError_t runtime_call(Body body) {
  Call const call;
  cudaError_t error = call->device_count > 0 ? body(*call) : cudaErrorNoDevice;
  if (call->memory.faulted()) error = cudaErrorIllegalAddress;
  if (error != cudaSuccess && error != cudaErrorNotReady) last_runtime_error() = error;
  return error;
}

/// The same, for a function that takes a stream.
template <class Body>
cudaError_t runtime_call(cudaStream_t handle, Body body) {
  return runtime_call([&](Process& process) {
    auto const stream = process.find_stream(handle);
    return stream ? body(process, stream) : cudaErrorInvalidResourceHandle;
  });
}

/// Writes a result through a pointer that the caller may have left null.
template <class T>
cudaError_t answer(T* destination, T const& value) {
  if (destination == nullptr) return cudaErrorInvalidValue;
  *destination = value;
  return cudaSuccess;
}

}  // namespace cuda_double
