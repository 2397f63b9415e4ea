#pragma once

#include <shardlib/core/callback.hpp>
#include <shardlib/core/dtype.hpp>
#include <shardlib/device/cpu.hpp>
#include <shardlib/device/gpu_loops.hpp>
#include <shardlib/device/placement.hpp>

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>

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

#ifdef SHARDLIB_COMPILED
// If the bodies for GPUs are missing, this name stands among the linker's errors.
extern char const cuda_bodies asm("shardlib_needs_implementation_cuda_cuh_or_the_component_cuda");
[[gnu::used, gnu::retain]] inline constexpr char const* needs_cuda_bodies = &cuda_bodies;
#endif

void check_cuda(cudaError_t status, std::string_view call);
int current_device();

std::size_t free_device_memory();
cudaPointerAttributes attributes_of(void const* data);
OutOfMemoryError out_of_device_memory(std::string_view what, std::uint64_t needed);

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
    void wait(Event const& event) const;

    /// Has no deadline. If a collective may be queued, use `Group::synchronize`.
    void synchronize() const;

   private:
    cudaStream_t stream_;
  };

  /// Owns a stream that does not wait for the default one. Its queued work outlives it.
  class Stream : public StreamRef {
   public:
    /// Lower numbers go first.
    explicit Stream(int priority = 0) : StreamRef{create(priority)}, owner_{get()} {}

   private:
    static cudaStream_t create(int priority);

    std::unique_ptr<CUstream_st, detail::DestroyWith<cudaStreamDestroy>> owner_;
  };

  /// Owns an event of the current GPU, without timing. Move-only. It may be destroyed while streams
  /// still wait for it.
  class Event {
   public:
    Event();

    /// Valid until the event is destroyed.
    [[nodiscard]] cudaEvent_t get() const { return owner_.get(); }
    /// Marks the work queued on `stream` so far, in place of any earlier mark. The host does not
    /// wait.
    void record(StreamRef stream);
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
  static void set_device(int device);

  /// Runs `work` with that GPU current, and drops what it throws. It is for destructors, which any
  /// thread may run: the calling thread keeps its GPU, and opens no context on it.
  static void on_device(int device, Callback<void()> work) noexcept;

  /// A new stream of the highest priority, for communication.
  static Stream urgent_stream();

  /// The device's current memory pool.
  static std::shared_ptr<Allocator> default_allocator();

  /// Pinned memory is read or written when the stream gets there; other host memory, by the time
  /// this returns.
  static void copy(void* to, void const* from, std::size_t bytes, StreamRef stream);

  /// `copy`, for disjoint rows.
  static void copy_rows(RowCopy const& rows, StreamRef stream);

  /// Queued on `stream`. The host does not wait.
  static void zero(void* data, std::size_t bytes, StreamRef stream);

  /// Whether `data` is managed or on some GPU, and so is not the host's.
  static bool is_on_device(void const* data) {
    cudaMemoryType const type = detail::attributes_of(data).type;
    return type == cudaMemoryTypeDevice || type == cudaMemoryTypeManaged;
  }

  /// Throws a `UsageError`, which calls `data` by `what`, unless it is managed or on the current
  /// GPU.
  static void require_accessible(void const* data, std::string_view what);

 private:
  /// Waits for a copy to pageable memory. CUDA 11.0 promised that it ends within the call, but
  /// later releases say only that it may.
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
  static std::shared_ptr<Allocator> default_allocator();

  /// Throws a `UsageError`, which calls `data` by `what`, unless CUDA has page-locked it.
  static void require_accessible(void const* data, std::string_view what);
};

namespace detail {

/// cuda_loops.cuh specialises this for `Cuda`.
template <class Place>
struct KernelLauncher {
  static_assert(!std::is_same_v<Place, Place>,
                "shardlib: this file launches a kernel on Cuda. Compile it with nvcc, and include "
                "<shardlib/device/cuda_loops.cuh>");
};

/// The only calls that need nvcc. They are not inline, so that the compiled mode can build the
/// library's own kernels apart from the code that launches them.
struct CudaGrid {
  template <class Function, class Place = Cuda>
  static void for_each(cudaStream_t stream, Index threads, Function const& function);
  template <class Function, class Place = Cuda>
  static void sum(cudaStream_t stream, Index groups, Function const& function, ExactSum* sum);
  template <class Work, class Place = Cuda>
  static std::size_t scratch_bytes(Work const& work);
  template <class Work, class Place = Cuda>
  static typename Work::Result run(cudaStream_t stream, Work const& work,
                                   std::span<std::byte> scratch);
};

template <class Function, class Place>
void CudaGrid::for_each(cudaStream_t stream, Index threads, Function const& function) {
  KernelLauncher<Place>::for_each(stream, threads, function);
}

template <class Function, class Place>
void CudaGrid::sum(cudaStream_t stream, Index groups, Function const& function, ExactSum* sum) {
  KernelLauncher<Place>::sum(stream, groups, function, sum);
}

template <class Work, class Place>
std::size_t CudaGrid::scratch_bytes(Work const& work) {
  return KernelLauncher<Place>::scratch_bytes(work);
}

template <class Work, class Place>
typename Work::Result CudaGrid::run(cudaStream_t stream, Work const& work,
                                    std::span<std::byte> scratch) {
  return KernelLauncher<Place>::run(stream, work, scratch);
}

template <>
struct Loops<Cuda> : GpuLoops<CudaGrid> {};

template <>
struct Loops<Pinned> : CpuLoops {};

}  // namespace detail

}  // namespace shardlib

#ifndef SHARDLIB_COMPILED
#include <shardlib/device/cuda.ipp>
#endif
