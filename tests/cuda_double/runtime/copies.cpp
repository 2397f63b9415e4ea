// Copies and fills. Each makes the host wait only where CUDA promises that it does.

#include <cstring>
#include <vector>

#include "cuda_double/runtime/entry.hpp"

using namespace cuda_double;

namespace {

enum class Place { invalid, pageable, pinned, device };

Place place_of(Memory& memory, void const* data, std::size_t bytes) {
  if (Block const* const block = memory.find(data, bytes)) {
    return block->on_device() ? Place::device : Place::pinned;
  }
  bool const freed_or_overrun = memory.is_device_address(data) || memory.find(data) != nullptr;
  return data == nullptr || freed_or_overrun ? Place::invalid : Place::pageable;
}

struct Copy {
  void* destination;
  void const* source;
  std::size_t bytes;
  Place to;
  Place from;

  Copy(Memory& memory, void* into, void const* out_of, std::size_t size)
      : destination{into},
        source{out_of},
        bytes{size},
        to{place_of(memory, into, size)},
        from{place_of(memory, out_of, size)} {}

  [[nodiscard]] bool between_hosts() const { return to != Place::device && from != Place::device; }

  [[nodiscard]] bool is_valid_as(cudaMemcpyKind kind) const {
    if (to == Place::invalid || from == Place::invalid) return false;
    if (kind == cudaMemcpyDefault) return true;
    // Pinned memory is mapped on the device, so it passes for either side.
    auto const fits = [](Place place, bool on_device) {
      return place != (on_device ? Place::pageable : Place::device);
    };
    return fits(to, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice) &&
           fits(from, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
  }
};

Mark enqueue_copy(Process& process, std::shared_ptr<Stream> const& stream, Copy const& copy) {
  ++process.counters.copies;
  if (copy.from == Place::device && copy.to != Place::device) {
    ++process.counters.device_to_host_copies;
  }
  if (copy.from == Place::pageable || copy.to == Place::pageable) {
    process.counters.pageable_bytes += static_cast<std::int64_t>(copy.bytes);
  } else if (copy.from != copy.to) {
    process.counters.pinned_bytes += static_cast<std::int64_t>(copy.bytes);
  }
  std::vector<std::byte> staged;
  if (copy.from == Place::pageable) {
    auto const* const source = static_cast<std::byte const*>(copy.source);
    staged.assign(source, source + copy.bytes);
  }
  auto run = [&process, copy, staging = std::move(staged)] {
    auto const usable = [&](void const* data, Place place) {
      return place == Place::pageable || process.memory.access(data, copy.bytes, "a copy");
    };
    if (!usable(copy.source, copy.from) || !usable(copy.destination, copy.to)) return;
    std::memmove(copy.destination, staging.empty() ? copy.source : staging.data(), copy.bytes);
  };
  return process.scheduler.enqueue_task(
      stream, std::move(run), process.durations.copied_byte * static_cast<double>(copy.bytes));
}

}  // namespace

cudaError_t cudaMemcpyAsync(void* destination, void const* source, std::size_t bytes,
                            cudaMemcpyKind kind, cudaStream_t handle) {
  return runtime_call(handle, [&](Process& process, auto const& stream) {
    if (bytes == 0) return cudaSuccess;
    Copy const copy{process.memory, destination, source, bytes};
    if (!copy.is_valid_as(kind)) return cudaErrorInvalidValue;
    Mark const end = enqueue_copy(process, stream, copy);
    if (copy.between_hosts()) {
      process.wait({end}, "cudaMemcpyAsync");
    } else if (copy.from == Place::pageable || copy.to == Place::pageable) {
      // CUDA may block here, so it counts. The wait that must follow a copy out is the same one.
      ++process.counters.host_waits;
      if (copy.to == Place::pageable) note_awaited({end});
    }
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpy2DAsync(void* destination, std::size_t destination_pitch, void const* source,
                              std::size_t source_pitch, std::size_t width, std::size_t height,
                              cudaMemcpyKind kind, cudaStream_t handle) {
  if (width > destination_pitch || width > source_pitch) return cudaErrorInvalidPitchValue;
  Call const call;
  Counters after_one_row = call->counters;
  cudaError_t status = cudaSuccess;
  for (std::size_t row = 0; row < height && status == cudaSuccess; ++row) {
    status = cudaMemcpyAsync(static_cast<std::byte*>(destination) + row * destination_pitch,
                             static_cast<std::byte const*>(source) + row * source_pitch, width,
                             kind, handle);
    if (row == 0) after_one_row = call->counters;
  }
  after_one_row.pinned_bytes = call->counters.pinned_bytes;
  after_one_row.pageable_bytes = call->counters.pageable_bytes;
  call->counters = after_one_row;  // All the rows are one copy.
  return status;
}

cudaError_t cudaMemcpy(void* destination, void const* source, std::size_t bytes,
                       cudaMemcpyKind kind) {
  return runtime_call(nullptr, [&](Process& process, auto const& stream) {
    if (bytes == 0) return cudaSuccess;
    Copy const copy{process.memory, destination, source, bytes};
    if (!copy.is_valid_as(kind)) return cudaErrorInvalidValue;
    Marks const earlier_work = process.scheduler.work_of(stream);
    Mark const end = enqueue_copy(process, stream, copy);
    if (copy.to != Place::device || copy.from == Place::pinned) {
      process.wait({end}, "cudaMemcpy");
    } else if (copy.from == Place::pageable) {
      if (all_awaited(earlier_work)) ++process.counters.host_waits;
      process.wait(earlier_work, "cudaMemcpy");  // The data is staged, but may not have landed.
    }
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t handle) {
  return runtime_call(handle, [&](Process& process, auto const& stream) {
    if (bytes == 0) return cudaSuccess;
    if (process.memory.find(data, bytes) == nullptr) return cudaErrorInvalidValue;
    ++process.counters.copies;
    process.scheduler.enqueue_task(stream, [&process, data, value, bytes] {
      if (process.memory.access(data, bytes, "a memset")) std::memset(data, value, bytes);
    });
    return cudaSuccess;
  });
}
