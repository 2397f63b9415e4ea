#pragma once

#include <climits>

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>

namespace shardlib::detail {

/// Processors fetch cache lines in pairs, so this keeps two writers out of each other's way.
inline constexpr std::size_t line_bytes = 128;

/// A number in shared memory that one rank raises and others wait for. It may wrap around.
class Counter {
 public:
  [[nodiscard]] std::uint32_t value() const { return value_.load(std::memory_order_acquire); }
  [[nodiscard]] bool has_reached(std::uint32_t target) const {
    return static_cast<std::int32_t>(value() - target) >= 0;
  }

  /// Publishes everything written before it.
  void raise_to(std::uint32_t value) {
    value_.store(value);
    if (sleepers_.load() != 0) futex(FUTEX_WAKE, INT_MAX, nullptr);
  }

  /// The same, for a counter that several ranks raise.
  void add_one() {
    ++value_;
    if (sleepers_.load() != 0) futex(FUTEX_WAKE, INT_MAX, nullptr);
  }

  /// Sleeps until the value changes, unless it has reached `target`.
  /// @pre `at_most` is under a second.
  void sleep(std::uint32_t target, std::chrono::nanoseconds at_most) {
    ++sleepers_;
    if (std::uint32_t const seen = value_.load(); static_cast<std::int32_t>(seen - target) < 0) {
      timespec const limit{0, static_cast<long>(at_most.count())};
      futex(FUTEX_WAIT, seen, &limit);
    }
    --sleepers_;
  }

 private:
  void futex(int operation, std::uint32_t argument, timespec const* limit) {
    ::syscall(SYS_futex, &value_, operation, argument, limit, nullptr, 0);
  }

  std::atomic<std::uint32_t> value_;
  std::atomic<std::uint32_t> sleepers_;
};

inline void relax_processor() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace shardlib::detail
