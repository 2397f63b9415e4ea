#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/device/cpu.hpp>
#include <shardlib/device/placement.hpp>

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

// The host's side of CUDA, which any compiler can build. To launch kernels, a file also includes
// cuda_loops.cuh and is compiled by nvcc.

struct __nv_bfloat16;
struct __half;

namespace shardlib {

// clang-format off
template <> struct DTypeTraits<__nv_bfloat16> : detail::HasDType<DType::bfloat16> {};
template <> struct DTypeTraits<__half> : detail::HasDType<DType::float16> {};
// clang-format on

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

inline void check_cuda(cudaError_t status, std::string_view call) {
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

inline int current_device() {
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

inline std::size_t free_device_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return free + pooled_device_memory();
}

inline cudaPointerAttributes attributes_of(void const* data) {
  cudaPointerAttributes found{};
  check_cuda(cudaPointerGetAttributes(&found, data), "cudaPointerGetAttributes");
  return found;
}

inline OutOfMemoryError out_of_device_memory(std::string_view what, std::uint64_t needed) {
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
    return data;
  }

  void deallocate(void* data, std::size_t /*bytes*/, NativeStream stream) noexcept override {
    static_cast<void>(cudaFreeAsync(data, static_cast<cudaStream_t>(stream)));
  }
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
    return data;
  }

  void deallocate(void* data, std::size_t /*bytes*/, NativeStream /*stream*/) noexcept override {
    static_cast<void>(cudaFreeHost(data));
  }
};

template <auto Destroy>
struct DestroyWith {
  template <class Handle>
  void operator()(Handle handle) const noexcept {
    static_cast<void>(Destroy(handle));
  }
};

}  // namespace detail

struct Pinned;

/// The memory and streams of the calling thread's current GPU.
///
/// A failure of the CUDA runtime is thrown as a `DeviceError`.
struct Cuda {
  /// The host memory that it copies to fastest.
  using Host = Pinned;

  static constexpr Memory memory = Memory::device;  ///< The host cannot read it.

  class Event;

  /// A borrowed stream. Name the default stream as `cudaStreamLegacy`.
  class StreamRef {
   public:
    using Place = Cuda;  ///< Lets a function find the placement from a stream.

    /// `stream` must outlive every use of this. A literal 0 or `nullptr` does not compile.
    StreamRef(cudaStream_t stream) : stream_{stream} {}
    StreamRef(std::nullptr_t) = delete;
    StreamRef(int) = delete;

    /// @{
    /// The borrowed handle, with its type and without.
    [[nodiscard]] cudaStream_t get() const { return stream_; }
    [[nodiscard]] NativeStream native() const { return stream_; }
    /// @}

    /// Holds this stream's later work until the event's latest `record`. The host does not wait.
    void wait(Event const& event) const {
      detail::check_cuda(cudaStreamWaitEvent(stream_, event.get(), 0), "cudaStreamWaitEvent");
    }

    /// Has no deadline. If a collective may be queued, use `Group::synchronize`.
    void synchronize() const {
      detail::check_cuda(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
    }

   private:
    cudaStream_t stream_;
  };

  /// Owns a stream that does not wait for the default one. Its queued work outlives it.
  class Stream : public StreamRef {
   public:
    /// Lower numbers go first.
    explicit Stream(int priority = 0) : StreamRef{create(priority)}, owner_{get()} {}

   private:
    static cudaStream_t create(int priority) {
      cudaStream_t stream = nullptr;
      detail::check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority),
                         "cudaStreamCreateWithPriority");
      return stream;
    }

    std::unique_ptr<CUstream_st, detail::DestroyWith<cudaStreamDestroy>> owner_;
  };

  /// Owns an event of the current GPU, without timing. Move-only. It may be destroyed while streams
  /// still wait for it.
  class Event {
   public:
    Event() {
      cudaEvent_t event = nullptr;
      detail::check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                         "cudaEventCreateWithFlags");
      owner_.reset(event);
    }

    /// Valid until the event is destroyed.
    [[nodiscard]] cudaEvent_t get() const { return owner_.get(); }
    /// Marks the work queued on `stream` so far, in place of any earlier mark. The host does not
    /// wait.
    void record(StreamRef stream) {
      detail::check_cuda(cudaEventRecord(get(), stream.get()), "cudaEventRecord");
    }
    /// Does not wait. True if it was never recorded, and false if the runtime reports an error.
    [[nodiscard]] bool has_passed() const { return cudaEventQuery(get()) == cudaSuccess; }

   private:
    std::unique_ptr<CUevent_st, detail::DestroyWith<cudaEventDestroy>> owner_;
  };

  /// Bytes that are free on the current GPU, with those that its current pool has cached.
  static std::uint64_t free_memory() { return detail::free_device_memory(); }

  /// The number of the calling thread's current GPU.
  static int device() { return detail::current_device(); }

  /// Makes a GPU the calling thread's current one.
  /// @throws DeviceError if the process sees no such GPU.
  static void set_device(int device) {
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

  /// A new stream of the highest priority, for communication.
  static Stream urgent_stream() {
    int least = 0;
    int greatest = 0;
    detail::check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest),
                       "cudaDeviceGetStreamPriorityRange");
    return Stream{greatest};
  }

  /// The device's current memory pool.
  static std::shared_ptr<Allocator> default_allocator() {
    return std::make_shared<detail::CudaAllocator>();
  }

  /// Pinned memory is read or written when the stream gets there; other host memory, by the time
  /// this returns.
  static void copy(void* to, void const* from, std::size_t bytes, StreamRef stream) {
    if (bytes == 0 || to == from) return;
    detail::check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()),
                       "cudaMemcpyAsync");
    finish_if_pageable(to, stream);
  }

  /// `copy`, for disjoint rows.
  static void copy_rows(RowCopy const& rows, StreamRef stream) {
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
           static_cast<std::byte const*>(rows.from) + row * rows.from_pitch, rows.row_bytes,
           stream);
    }
  }

  /// Queued on `stream`. The host does not wait.
  static void zero(void* data, std::size_t bytes, StreamRef stream) {
    if (bytes == 0) return;
    detail::check_cuda(cudaMemsetAsync(data, 0, bytes, stream.get()), "cudaMemsetAsync");
  }

  /// Throws a `UsageError`, which calls `data` by `what`, unless it is managed or on the current
  /// GPU.
  static void require_accessible(void const* data, std::string_view what) {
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

 private:
  /// CUDA 11.0 promised that such a copy ends within the call. Later releases say only that it may.
  static void finish_if_pageable(void const* to, StreamRef stream) {
    if (detail::attributes_of(to).type == cudaMemoryTypeUnregistered) stream.synchronize();
  }
};

/// Page-locked host memory, which a GPU can copy to and from beside its kernels. In all else it is
/// `Cpu`. Before freeing it, wait for the CUDA streams that copy it.
struct Pinned : Cpu {
  /// The placement of the group that a pinned tensor lives on, unless it names another.
  using Device = Cuda;

  static constexpr Memory memory = Memory::pinned;  ///< Every GPU sees it as pinned.

  /// Uses `cudaHostAlloc` and `cudaFreeHost`, which take no stream.
  static std::shared_ptr<Allocator> default_allocator() {
    return std::make_shared<detail::PinnedAllocator>();
  }

  /// Throws a `UsageError`, which calls `data` by `what`, unless CUDA has page-locked it.
  static void require_accessible(void const* data, std::string_view what) {
    if (detail::attributes_of(data).type == cudaMemoryTypeHost) return;
    throw UsageError(what, " is not pinned. Use a Buffer<T, Pinned>, or cudaHostRegister.");
  }
};

template <>
struct detail::Loops<Pinned> : detail::CpuLoops {};

}  // namespace shardlib
