// Streams, events and launches.

#include <utility>

#include "cuda_double/runtime/entry.hpp"

using namespace cuda_double;

namespace {

template <class Body>
cudaError_t event_call(cudaEvent_t handle, Body body) {
  return runtime_call([&](Process& process) {
    auto const event = process.events.find(handle);
    return event ? body(process, *event) : cudaErrorInvalidResourceHandle;
  });
}

}  // namespace

void cuda_double::launch(cudaStream_t handle, std::function<void()> kernel) {
  runtime_call(handle, [&](Process& process, auto const& stream) {
    if (!stream->belongs_to(current_device())) {
      report(concat("a launch on a stream of device ", stream->device, " while device ",
                    current_device(), " is current"));
      return cudaErrorInvalidResourceHandle;
    }
    ++process.counters.launches;
    auto run = [&process, body = std::move(kernel)]() noexcept {
      process.memory.expose();
      running = {};
      body();
      if (process.after_kernel) process.after_kernel(body.target_type());
    };
    process.scheduler.enqueue_task(stream, std::move(run), process.durations.kernel);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return runtime_call([&](Process& process) {
    if (handle == nullptr || flags > cudaStreamNonBlocking) return cudaErrorInvalidValue;
    ++process.counters.allocations;
    *handle = process.streams.add(
        process.scheduler.create_stream(current_device(), flags == cudaStreamDefault));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) {
  return cudaStreamCreateWithFlags(handle, cudaStreamDefault);
}

// A priority is a hint, so no schedule honours it.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
  return cudaStreamCreateWithFlags(handle, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return runtime_call(handle, [&](Process& process, auto const& stream) {
    if (!process.streams.remove(handle)) return cudaErrorInvalidResourceHandle;
    stream->destroyed = true;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return runtime_call(handle, [](Process& process, auto const& stream) {
    return process.poll(process.scheduler.work_of(stream)) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return runtime_call(handle, [](Process& process, auto const& stream) {
    process.wait(process.scheduler.work_of(stream), "cudaStreamSynchronize");
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned) {
  return runtime_call(handle, [&](Process& process, auto const& stream) {
    auto const event = process.events.find(event_handle);
    if (!event) return cudaErrorInvalidResourceHandle;
    ++process.counters.stream_waits;
    process.scheduler.enqueue(stream, {.after = {event->recorded}});
    return cudaSuccess;
  });
}

// Nothing is ever captured, so the mode has no effect.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  std::swap(*mode, current);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return runtime_call([&](Process& process) {
    if (handle == nullptr) return cudaErrorInvalidValue;
    ++process.counters.allocations;
    *handle = process.events.add(std::make_shared<Event>(
        Event{.device = current_device(), .timed = (flags & cudaEventDisableTiming) == 0}));
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  return cudaEventCreateWithFlags(handle, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return runtime_call([&](Process& process) {
    return process.events.remove(handle) ? cudaSuccess : cudaErrorInvalidResourceHandle;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  return event_call(handle, [&](Process& process, Event& event) {
    auto const stream = process.find_stream(stream_handle);
    if (!stream || !stream->belongs_to(event.device)) return cudaErrorInvalidResourceHandle;
    event.recorded = process.scheduler.enqueue(stream, {});
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return event_call(handle, [](Process& process, Event const& event) {
    return process.poll({event.recorded}) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return event_call(handle, [](Process& process, Event const& event) {
    process.wait({event.recorded}, "cudaEventSynchronize");
    return cudaSuccess;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  return runtime_call([&](Process& process) {
    auto const start = process.events.find(from);
    auto const end = process.events.find(to);
    for (auto const& event : {start, end}) {
      if (!event || !event->timed || !event->recorded.stream) return cudaErrorInvalidResourceHandle;
    }
    if (!all_reached({start->recorded, end->recorded})) return cudaErrorNotReady;
    double const seconds = end->recorded.time - start->recorded.time;
    return answer(milliseconds, static_cast<float>(1000 * seconds));
  });
}
