#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <utility>

#include "cuda_double/addresses.hpp"
#include "cuda_double/control.hpp"
#include "cuda_double/engine/report.hpp"
#include "cuda_double/trace/races.hpp"
#include "cuda_double/trace/warp_requests.hpp"

namespace cuda_double {
namespace {

struct KernelTrace {
  WarpRequests requests;
  Races races;
};

// These are plain values, since traced code also runs before `main`.
KernelTrace* running_trace = nullptr;
std::uintptr_t traced_start = 0;
std::size_t traced_bytes = 0;

void note_access(void const* instruction, std::uintptr_t address, std::size_t bytes,
                 bool is_write) {
  if (address - traced_start >= traced_bytes) return;
  running_trace->requests.add(instruction, address, bytes);
  running_trace->races.add(address, bytes, is_write);
}

std::string readable_name(std::type_info const& type) {
  std::unique_ptr<char, decltype(&std::free)> const name{
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), &std::free};
  return name ? name.get() : type.name();
}

void drain_device() {
  if (cudaDeviceSynchronize() != cudaSuccess) die("the device failed while addresses were traced");
}

}  // namespace

std::map<std::string, Traffic> traffic_of(std::function<void()> const& work) {
  struct Tracing {
    KernelTrace trace;
    std::map<std::string, Traffic> kernels;

    Tracing() {
      drain_device();
      running_trace = &trace;
      traced_start = reinterpret_cast<std::uintptr_t>(device_addresses().data());
      traced_bytes = device_addresses().size();
      after_each_kernel([this](std::type_info const& type) {
        Traffic& traffic = kernels[readable_name(type)];
        trace.requests.add_to(traffic);
        traffic.races += trace.races.count();
        trace = {};
      });
    }
    Tracing(Tracing const&) = delete;
    Tracing& operator=(Tracing const&) = delete;
    ~Tracing() {
      after_each_kernel(nullptr);
      traced_bytes = 0;
    }
  } tracing;
  work();
  drain_device();
  return std::move(tracing.kernels);
}

}  // namespace cuda_double

// g++ calls these before each access, and leaves it to the program to define them.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define CUDA_DOUBLE_TRACE(size, bytes, ...)                                       \
  extern "C" void __asan_load##size##_noabort(__VA_ARGS__) {                      \
    cuda_double::note_access(__builtin_return_address(0), address, bytes, false); \
  }                                                                               \
  extern "C" void __asan_store##size##_noabort(__VA_ARGS__) {                     \
    cuda_double::note_access(__builtin_return_address(0), address, bytes, true);  \
  }

CUDA_DOUBLE_TRACE(1, 1, std::uintptr_t address)
CUDA_DOUBLE_TRACE(2, 2, std::uintptr_t address)
CUDA_DOUBLE_TRACE(4, 4, std::uintptr_t address)
CUDA_DOUBLE_TRACE(8, 8, std::uintptr_t address)
CUDA_DOUBLE_TRACE(16, 16, std::uintptr_t address)
CUDA_DOUBLE_TRACE(N, bytes, std::uintptr_t address, std::size_t bytes)
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(char const* /*file*/) {}
extern "C" void __asan_after_dynamic_init() {}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
