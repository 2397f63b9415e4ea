#include <cstdlib>
#include <new>

#include "support/counted_new.hpp"
#include "support/harness.hpp"

// This replaces the allocation functions of the whole test program.

namespace {

thread_local long calls_of_new = 0;

void* counted(std::size_t bytes, std::size_t alignment) {
  if (!test::is_inside_backend()) ++calls_of_new;
  void* const data = std::aligned_alloc(alignment, sl::detail::round_up(bytes + 1, alignment));
  return data != nullptr ? data : throw std::bad_alloc{};
}

}  // namespace

long test::allocations() { return calls_of_new; }

// clang-format off
void* operator new(std::size_t bytes) { return counted(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, std::align_val_t to) { return counted(bytes, std::size_t(to)); }
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::align_val_t) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t, std::align_val_t) noexcept { std::free(data); }
// clang-format on
