#include <cstdio>

#include "cuda_double/runtime/entry.hpp"

using namespace cuda_double;

namespace {

template <class Body>
cudaError_t device_call(int device, Body body) {
  return runtime_call([&](Process& process) {
    return device >= 0 && device < process.device_count ? body(process) : cudaErrorInvalidDevice;
  });
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  answer(count, 0);
  return runtime_call([&](Process& process) { return answer(count, process.device_count); });
}

cudaError_t cudaSetDevice(int device) {
  return device_call(device, [&](Process&) { return answer(&current_device(), device); });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call([&](Process&) { return answer(device, current_device()); });
}

cudaError_t cudaDeviceGetPCIBusId(char* bus_id, int length, int device) {
  return device_call(device, [&](Process&) {
    if (bus_id == nullptr || length <= 0) return cudaErrorInvalidValue;
    std::snprintf(bus_id, length, "0000:%02X:00.0", static_cast<unsigned>(device + 1));
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int device) {
  return device_call(device, [&](Process& process) {
    cudaDeviceProp properties{};
    std::snprintf(properties.name, sizeof properties.name, "CUDA test double");
    std::snprintf(properties.uuid.bytes, sizeof properties.uuid.bytes, "double-%08x",
                  static_cast<unsigned>(device));
    properties.totalGlobalMem = process.memory.capacity();
    properties.major = 9;
    properties.minor = 0;
    properties.pciBusID = device + 1;
    return answer(result, properties);
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call([&](Process&) {
    answer(least, 0);  // Either may be null.
    answer(greatest, -5);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call([](Process& process) {
    process.wait(process.scheduler.all_work(), "cudaDeviceSynchronize");
    process.memory.audit_all_freed();
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  return device_call(device, [&](Process& process) {
    return answer(pool, reinterpret_cast<cudaMemPool_t>(&process.memory));
  });
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  return cudaDeviceGetDefaultMemPool(pool, device);
}

// The pool keeps what is freed until the next blocking wait, whatever it is told.

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr attribute, void* value) {
  return runtime_call([&](Process& process) {
    if (attribute < cudaMemPoolAttrReleaseThreshold) return answer(static_cast<int*>(value), 1);
    bool const is_usage = attribute != cudaMemPoolAttrReleaseThreshold;
    std::uint64_t bytes = is_usage ? process.memory.live_bytes() : 0;
    if (attribute == cudaMemPoolAttrReservedMemCurrent) bytes += process.memory.pooled_bytes();
    return answer(static_cast<std::uint64_t*>(value), bytes);
  });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) {
  return runtime_call([](Process&) { return cudaSuccess; });
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, std::size_t) {
  return runtime_call([](Process&) { return cudaSuccess; });
}
