#pragma once

#include <shardlib/device/allocator.hpp>
#include <shardlib/interop/c/boundary.hpp>

#include <chrono>
#include <cstdint>
#include <memory>

namespace shardlib::detail::c {

class CallersAllocator final : public Allocator {
 public:
  explicit CallersAllocator(shardlib_allocator const& callbacks) : callbacks_{callbacks} {
    required(callbacks.allocate, "allocator.allocate");
    required(callbacks.deallocate, "allocator.deallocate");
  }

  void* allocate(std::size_t bytes, NativeStream stream) override {
    void* const data = callbacks_.allocate(callbacks_.context, bytes, stream);
    if (data == nullptr) {
      throw OutOfMemoryError("the caller's allocator refused ", describe_bytes(bytes),
                             ". Give it more memory, or use a smaller model.");
    }
    if (reinterpret_cast<std::uintptr_t>(data) % 64 == 0) return data;
    deallocate(data, bytes, stream);
    throw UsageError("the caller's allocator gave misaligned memory. Align it to 64 bytes.");
  }

  void deallocate(void* data, std::size_t bytes, NativeStream stream) noexcept override {
    callbacks_.deallocate(callbacks_.context, data, bytes, stream);
  }

 private:
  shardlib_allocator callbacks_;
};

/// Converts to the options of any way to make a group, each of which has only some of the fields.
template <class Options>
Options group_options(shardlib_group_options const* pointer) {
  constexpr std::int64_t a_year_ms = std::int64_t{365} * 24 * 3600 * 1000;
  shardlib_group_options const given = or_zeros(pointer);
  Options options;
  if (given.timeout_ms != 0)
    options.timeout = std::chrono::milliseconds{std::min(given.timeout_ms, a_year_ms)};
  if constexpr (requires { options.check_calls; }) options.check_calls = given.check_calls != 0;
  if constexpr (requires { options.blocking; }) take(options.blocking, given.blocking);
  if constexpr (requires { options.zero_copy; }) take(options.zero_copy, given.zero_copy);
  if constexpr (requires { options.allocator; }) {
    if (given.allocator.allocate != nullptr || given.allocator.deallocate != nullptr) {
      options.allocator = std::make_shared<CallersAllocator>(given.allocator);
    }
  }
  return options;
}

}  // namespace shardlib::detail::c
