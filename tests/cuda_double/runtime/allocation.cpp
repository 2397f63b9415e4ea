#include "cuda_double/runtime/entry.hpp"

using namespace cuda_double;

namespace {

using Origin = Block::Origin;

cudaError_t allocate(Process& process, void** data, std::size_t bytes, Origin origin) {
  if (data == nullptr) return cudaErrorInvalidValue;
  *data = nullptr;
  if (bytes == 0) return cudaSuccess;
  Block const* const block = process.memory.allocate(bytes, origin, current_device());
  if (block == nullptr) return cudaErrorMemoryAllocation;
  ++process.counters.allocations;
  *data = block->data;
  return cudaSuccess;
}

/// The block that a device free may be given: `data` is its start, and the runtime allocated it.
Block* freeable(Process& process, void* data) {
  Block* const block = process.memory.find(data);
  if (block == nullptr || block->data != data) return nullptr;
  return block->origin == Origin::device || block->origin == Origin::pool ? block : nullptr;
}

}  // namespace

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return runtime_call(
      [&](Process& process) { return allocate(process, data, bytes, Origin::device); });
}

cudaError_t cudaFree(void* data) {
  return runtime_call([&](Process& process) {
    if (data == nullptr) return cudaSuccess;
    Block* const block = freeable(process, data);
    if (block == nullptr) return cudaErrorInvalidValue;
    process.memory.disown(*block);
    // CUDA synchronizes here, except for stream-ordered memory.
    if (block->origin != Origin::pool) process.wait(process.scheduler.all_work(), "cudaFree");
    process.memory.release(*block);
    return cudaSuccess;
  });
}

cudaError_t cudaMallocAsync(void** data, std::size_t bytes, cudaStream_t handle) {
  return runtime_call(handle, [&](Process& process, auto const& stream) {
    cudaError_t const error = allocate(process, data, bytes, Origin::pool);
    if (error != cudaSuccess || bytes == 0) return error;
    Block* const block = process.memory.find(*data);
    if (!stream->implicit()) block->device = stream->device;
    block->usable = false;
    process.scheduler.enqueue_task(stream, [&process, block] {
      // Whatever another stream wrote too early went to the previous owner.
      process.memory.expose();
      poison(block->data, block->bytes);
      block->usable = true;
    });
    return cudaSuccess;
  });
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t handle) {
  return runtime_call(handle, [&](Process& process, auto const& stream) {
    if (data == nullptr) return cudaSuccess;
    Block* const block = freeable(process, data);
    if (block == nullptr) return cudaErrorInvalidValue;
    process.memory.disown(*block);
    process.scheduler.enqueue_task(stream, [&process, block] { process.memory.release(*block); });
    return cudaSuccess;
  });
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned) {
  return runtime_call(
      [&](Process& process) { return allocate(process, data, bytes, Origin::pinned); });
}

cudaError_t cudaMallocHost(void** data, std::size_t bytes) {
  return cudaHostAlloc(data, bytes, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void* data) {
  return runtime_call([&](Process& process) {
    if (data == nullptr) return cudaSuccess;
    Block* const block = process.memory.find(data);
    if (block == nullptr || block->data != data || block->on_device()) return cudaErrorInvalidValue;
    process.memory.disown(*block);
    process.wait(process.scheduler.all_work(), "cudaFreeHost");
    process.memory.release(*block);
    return cudaSuccess;
  });
}

cudaError_t cudaMemGetInfo(std::size_t* free_bytes, std::size_t* total_bytes) {
  return runtime_call([&](Process& process) {
    answer(free_bytes, process.memory.free_bytes() - process.memory.pooled_bytes());
    answer(total_bytes, process.memory.capacity());
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* result, void const* data) {
  return runtime_call([&](Process& process) {
    cudaPointerAttributes attributes{};
    attributes.type = cudaMemoryTypeUnregistered;
    attributes.device = cudaInvalidDeviceId;
    if (Block const* const block = process.memory.find(data)) {
      attributes.type = block->on_device() ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
      attributes.device = block->device;
      attributes.devicePointer = const_cast<void*>(data);
      attributes.hostPointer = block->on_device() ? nullptr : attributes.devicePointer;
    }
    return answer(result, attributes);
  });
}
