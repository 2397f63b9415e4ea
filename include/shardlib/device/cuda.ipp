#pragma once

#include <shardlib/device/cuda.hpp>

#include <algorithm>
#include <atomic>
#include <thread>

namespace shardlib {

namespace detail {

inline char const* cuda_remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      return "Compile for this GPU, as with CMAKE_CUDA_ARCHITECTURES=native.";
    case cudaErrorInvalidResourceHandle:
      return "Check that the stream lives, and that its GPU is this thread's current one.";
    case cudaErrorInitializationError:
      return "Check the driver, and that the process did not use CUDA before it forked.";
    case cudaErrorNotSupported:
      return "If this GPU has no memory pools, give the group an allocator.";
    default:
      return "An earlier kernel may be the cause; compute-sanitizer will show which.";
  }
}

SHARDLIB_BODY void check_cuda(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or the next launch would report it again
  if (status == cudaErrorNoDevice || status == cudaErrorInsufficientDriver ||
      status == cudaErrorStubLibrary) {
    throw DeviceError("there is no CUDA device (", cudaGetErrorName(status),
                      "). Check the driver and CUDA_VISIBLE_DEVICES, or use the Cpu placement.");
  }
  throw DeviceError(call, " failed with ", cudaGetErrorName(status), ": ",
                    cudaGetErrorString(status), ". ", cuda_remedy(status));
}

SHARDLIB_BODY int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

/// What `cudaFreeAsync` has freed stays in the pool until a blocking wait, and shardlib only polls.
inline std::size_t pooled_device_memory() {
  cudaMemPool_t pool = nullptr;
  std::uint64_t reserved = 0;
  std::uint64_t used = 0;
  if (cudaDeviceGetMemPool(&pool, current_device()) == cudaSuccess &&
      cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &reserved) == cudaSuccess &&
      cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used) == cudaSuccess) {
    return reserved - std::min(used, reserved);
  }
  static_cast<void>(cudaGetLastError());  // some virtual GPUs have no pools
  return 0;
}

SHARDLIB_BODY std::size_t free_device_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return free + pooled_device_memory();
}

SHARDLIB_BODY cudaPointerAttributes attributes_of(void const* data) {
  cudaPointerAttributes found{};
  check_cuda(cudaPointerGetAttributes(&found, data), "cudaPointerGetAttributes");
  return found;
}

SHARDLIB_BODY OutOfMemoryError out_of_device_memory(std::string_view what, std::uint64_t needed) {
  return out_of_memory(what, concat("GPU ", current_device(), "'s"), needed, free_device_memory());
}

class CudaAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, NativeStream stream) override {
    void* data = nullptr;
    cudaError_t const status = cudaMallocAsync(&data, bytes, static_cast<cudaStream_t>(stream));
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      throw out_of_device_memory("a buffer", bytes);
    }
    check_cuda(status, "cudaMallocAsync");
    device_ = current_device();
    return data;
  }

  void deallocate(void* data, std::size_t /*bytes*/, NativeStream stream) noexcept override {
    Cuda::on_device(device_, [&] {
      static_cast<void>(cudaFreeAsync(data, static_cast<cudaStream_t>(stream)));
    });
  }

 private:
  std::atomic<int> device_ = 0;
};

class PinnedAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, NativeStream /*stream*/) override {
    if (bytes >= huge_page_bytes) require_host_memory("a pinned buffer", bytes);
    void* data = nullptr;
    cudaError_t const status = cudaHostAlloc(&data, bytes, cudaHostAllocPortable);
    if (status == cudaErrorMemoryAllocation) {
      static_cast<void>(cudaGetLastError());
      throw out_of_memory("a buffer", "pinned host", bytes, free_host_memory());
    }
    check_cuda(status, "cudaHostAlloc");
    device_ = current_device();
    return data;
  }

  void deallocate(void* data, std::size_t /*bytes*/, NativeStream /*stream*/) noexcept override {
    Cuda::on_device(device_, [&] { static_cast<void>(cudaFreeHost(data)); });
  }

 private:
  std::atomic<int> device_ = 0;
};

}  // namespace detail

SHARDLIB_BODY void Cuda::StreamRef::wait(Event const& event) const {
  detail::check_cuda(cudaStreamWaitEvent(stream_, event.get(), 0), "cudaStreamWaitEvent");
}

SHARDLIB_BODY void Cuda::StreamRef::synchronize() const {
  detail::check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
}

SHARDLIB_BODY cudaStream_t Cuda::Stream::create(int priority) {
  cudaStream_t stream = nullptr;
  detail::check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority),
                     "cudaStreamCreateWithPriority");
  return stream;
}

SHARDLIB_BODY Cuda::Event::Event() {
  cudaEvent_t event = nullptr;
  detail::check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                     "cudaEventCreateWithFlags");
  owner_.reset(event);
}

SHARDLIB_BODY void Cuda::Event::record(StreamRef stream) {
  detail::check_cuda(cudaEventRecord(get(), stream.get()), "cudaEventRecord");
}

SHARDLIB_BODY void Cuda::set_device(int device) {
  int count = 0;
  detail::check_cuda(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  if (count == 0) detail::check_cuda(cudaErrorNoDevice, "cudaGetDeviceCount");
  if (device < 0 || device >= count) {
    throw DeviceError("there is no GPU ", device, ": this process sees ", count,
                      ". Use a number from 0 to ", count - 1,
                      ", start no more ranks than GPUs, or check CUDA_VISIBLE_DEVICES.");
  }
  detail::check_cuda(cudaSetDevice(device), "cudaSetDevice");
}

SHARDLIB_BODY void Cuda::on_device(int device, Callback<void()> work) noexcept {
  int current = device;
  static_cast<void>(cudaGetDevice(&current));
  if (current == device) return detail::ignoring_errors(work);
  // Going back to this thread's GPU would open a context there, so another thread does the work.
  auto const there = [&] {
    static_cast<void>(cudaSetDevice(device));
    detail::ignoring_errors(work);
  };
  detail::ignoring_errors([&] { std::thread{there}.join(); });
}

SHARDLIB_BODY Cuda::Stream Cuda::urgent_stream() {
  int least = 0;
  int greatest = 0;
  detail::check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest),
                     "cudaDeviceGetStreamPriorityRange");
  return Stream{greatest};
}

SHARDLIB_BODY std::shared_ptr<Allocator> Cuda::default_allocator() {
  return std::make_shared<detail::CudaAllocator>();
}

SHARDLIB_BODY void Cuda::copy(void* to, void const* from, std::size_t bytes, StreamRef stream) {
  if (bytes == 0 || to == from) return;
  detail::check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()),
                     "cudaMemcpyAsync");
  finish_if_pageable(to, stream);
}

SHARDLIB_BODY void Cuda::copy_rows(RowCopy const& rows, StreamRef stream) {
  constexpr std::size_t max_pitch = (std::size_t{1} << 31) - 1;
  if (rows.rows > 1 && rows.row_bytes > 0 &&
      std::max(rows.to_pitch, rows.from_pitch) <= max_pitch) {
    detail::check_cuda(
        cudaMemcpy2DAsync(rows.to, rows.to_pitch, rows.from, rows.from_pitch, rows.row_bytes,
                          rows.rows, cudaMemcpyDefault, stream.get()),
        "cudaMemcpy2DAsync");
    return finish_if_pageable(rows.to, stream);
  }
  for (std::size_t row = 0; row < rows.rows; ++row) {
    copy(static_cast<std::byte*>(rows.to) + row * rows.to_pitch,
         static_cast<std::byte const*>(rows.from) + row * rows.from_pitch, rows.row_bytes, stream);
  }
}

SHARDLIB_BODY void Cuda::zero(void* data, std::size_t bytes, StreamRef stream) {
  if (bytes == 0) return;
  detail::check_cuda(cudaMemsetAsync(data, 0, bytes, stream.get()), "cudaMemsetAsync");
}

SHARDLIB_BODY void Cuda::require_accessible(void const* data, std::string_view what) {
  cudaPointerAttributes const found = detail::attributes_of(data);
  if (found.type == cudaMemoryTypeManaged) return;
  if (found.type != cudaMemoryTypeDevice) {
    throw UsageError(what,
                     " is in host memory, but must be in the GPU's. Copy it to a "
                     "Buffer<T, Cuda> first.");
  }
  if (int const current = detail::current_device(); found.device != current) {
    throw UsageError(what, " is on GPU ", found.device, ", but the current one is ", current,
                     ". Call Cuda::set_device on this thread, or move the data.");
  }
}

SHARDLIB_BODY std::shared_ptr<Allocator> Pinned::default_allocator() {
  return std::make_shared<detail::PinnedAllocator>();
}

SHARDLIB_BODY void Pinned::require_accessible(void const* data, std::string_view what) {
  if (detail::attributes_of(data).type == cudaMemoryTypeHost) return;
  throw UsageError(what, " is not pinned. Use a Buffer<T, Pinned>, or cudaHostRegister.");
}

}  // namespace shardlib
