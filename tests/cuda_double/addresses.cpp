#include <cxxabi.h>

#include <algorithm>
#include <bitset>
#include <cstdlib>
#include <memory>
#include <tuple>
#include <utility>

#include "cuda_double/addresses.hpp"
#include "cuda_double/control.hpp"
#include "cuda_double/engine/report.hpp"

namespace cuda_double {
namespace {

constexpr std::int64_t warp_size = 32;
constexpr std::size_t line_bytes = 128;
/// A GPU thread copies a larger object in several accesses.
constexpr std::size_t widest_access = 16;

/// The accesses of the kernel that is running.
class WarpRequests {
 public:
  void add(void const* instruction, std::uintptr_t address, std::size_t bytes) {
    while (bytes > 0) {
      int const turn = turns_[{running_thread, instruction}]++;
      std::size_t const offset = address % line_bytes;
      std::size_t const length = std::min({bytes, widest_access, line_bytes - offset});
      used_[{running_thread / warp_size, instruction, turn, address / line_bytes}] |=
          ~Line{} >> (line_bytes - length) << offset;
      address += length;
      bytes -= length;
    }
  }

  void move_to(Traffic& traffic) {
    std::map<std::pair<void const*, std::uintptr_t>, Line> scattered;
    for (auto const& [request, used] : std::exchange(used_, {})) {
      if (2 * used.count() >= line_bytes) {
        traffic.coalesced_bytes += static_cast<std::int64_t>(used.count());
      } else {
        scattered[{std::get<1>(request), std::get<3>(request)}] |= used;
      }
    }
    for (auto const& [line, used] : scattered)
      traffic.scattered_bytes += static_cast<std::int64_t>(used.count());
    turns_.clear();
  }

 private:
  using Line = std::bitset<line_bytes>;

  /// How often each thread has come to each instruction.
  std::map<std::pair<std::int64_t, void const*>, int> turns_;
  /// By warp, instruction, turn and line.
  std::map<std::tuple<std::int64_t, void const*, int, std::uintptr_t>, Line> used_;
};

// These are plain values, since traced code also runs before `main`.
WarpRequests* requests = nullptr;
std::uintptr_t traced_start = 0;
std::size_t traced_bytes = 0;

void note_access(void const* instruction, std::uintptr_t address, std::size_t bytes) {
  if (address - traced_start < traced_bytes) requests->add(instruction, address, bytes);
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
    WarpRequests running;
    std::map<std::string, Traffic> kernels;

    Tracing() {
      drain_device();
      requests = &running;
      traced_start = reinterpret_cast<std::uintptr_t>(device_addresses().data());
      traced_bytes = device_addresses().size();
      after_each_kernel(
          [this](auto const& type) { running.move_to(kernels[readable_name(type)]); });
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
#define CUDA_DOUBLE_TRACE(name, bytes, ...)                                                    \
  extern "C" void __asan_##name##_noabort(std::uintptr_t address __VA_OPT__(, ) __VA_ARGS__) { \
    cuda_double::note_access(__builtin_return_address(0), address, bytes);                     \
  }
#define CUDA_DOUBLE_TRACE_SIZES(kind) \
  CUDA_DOUBLE_TRACE(kind##1, 1, )     \
  CUDA_DOUBLE_TRACE(kind##2, 2, )     \
  CUDA_DOUBLE_TRACE(kind##4, 4, )     \
  CUDA_DOUBLE_TRACE(kind##8, 8, )     \
  CUDA_DOUBLE_TRACE(kind##16, 16, )   \
  CUDA_DOUBLE_TRACE(kind##N, bytes, std::size_t bytes)

CUDA_DOUBLE_TRACE_SIZES(load)
CUDA_DOUBLE_TRACE_SIZES(store)
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(char const* /*file*/) {}
extern "C" void __asan_after_dynamic_init() {}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
