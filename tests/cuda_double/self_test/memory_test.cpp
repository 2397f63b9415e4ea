#include <sys/resource.h>
#include <sys/wait.h>

#include <cmath>
#include <csignal>

#include "cuda_double/self_test/harness.hpp"

namespace cuda_double::test {
namespace {

/// Frees memory on one stream while a starved stream, which nothing waits for, still uses it.
void free_under(std::function<void(float*, cudaStream_t)> const& use, cudaError_t expected) {
  cudaStream_t owner = new_stream();
  cudaStream_t user = new_stream();
  starve(user);
  float* data = nullptr;
  ok(cudaMallocAsync(&data, sizeof(float), owner));
  launch(owner, [=] { *data = 1; });
  order(owner, user);
  use(data, user);
  ok(cudaFreeAsync(data, owner));
  CHECK(cudaStreamSynchronize(user) == expected);
}

TEST_CASE("a host read of device memory faults") {
  int const status = status_of([] {
    rlimit const no_core{0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    std::signal(SIGSEGV, SIG_DFL);  // In place of a sanitizer's handler.
    int const volatile* const data = upload<int>({1});
    [[maybe_unused]] int const value = *data;
  });
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV));
}

TEST_CASE("fresh memory is poisoned, also when it is recycled") {
  isolated([] {
    constexpr std::size_t floats = 5 << 20;
    for (int round = 0; round < 5; ++round) {
      auto* const data = allocate<float>(floats);
      CHECK(std::isnan(download(data + floats - 1, 1, nullptr)[0]));
      ok(cudaMemsetAsync(data, 0, floats * sizeof(float)));
      ok(cudaFree(data));
    }
  });
}

TEST_CASE("a kernel that reads after the free sees poison") {
  isolated([] {
    float seen = 0;
    free_under([&](float* data, cudaStream_t user) { launch(user, [&, data] { seen = *data; }); },
               cudaSuccess);
    CHECK(std::isnan(seen));
  });
}

TEST_CASE("a write after the free is an illegal access") {
  isolated([] {
    free_under([](float* data, cudaStream_t user) { launch(user, [=] { *data = 2; }); },
               cudaErrorIllegalAddress);
  });
  isolated([] {
    free_under([](float* data, cudaStream_t user) { ok(cudaMemsetAsync(data, 0, 4, user)); },
               cudaErrorIllegalAddress);
  });
}

TEST_CASE("a write past the end is found at the free") {
  isolated([] {
    int* const data = allocate<int>(3);
    launch(nullptr, [=] { data[3] = 0; });
    CHECK(cudaFree(data) == cudaErrorIllegalAddress);
  });
}

TEST_CASE("pinned memory is read when a copy runs, and pageable memory at the call") {
  isolated([] {
    set_schedule(Schedule::lazy);
    cudaStream_t stream = new_stream();
    int* const data = allocate<int>(2);
    int* pinned = nullptr;
    ok(cudaMallocHost(&pinned, sizeof(int)));
    int pageable = *pinned = 1;
    ok(cudaMemcpyAsync(data, pinned, sizeof(int), cudaMemcpyHostToDevice, stream));
    ok(cudaMemcpyAsync(data + 1, &pageable, sizeof(int), cudaMemcpyHostToDevice, stream));
    pageable = *pinned = 2;
    CHECK(counters().host_waits == 1);
    CHECK(download(data, 2, stream) == std::vector{2, 1});
    CHECK(counters().host_waits == 2);
    CHECK(counters().device_to_host_copies == 1);
    CHECK(counters().allocations == 3);

    CHECK(cudaMemcpy(&pageable, data, 4, cudaMemcpyHostToDevice) == cudaErrorInvalidValue);
    CHECK(cudaMemcpy(data + 1, data, 8, cudaMemcpyDefault) == cudaErrorInvalidValue);
    auto const type_of = [](void const* pointer) {
      cudaPointerAttributes attributes{};
      ok(cudaPointerGetAttributes(&attributes, pointer));
      return attributes.type;
    };
    CHECK(type_of(data + 1) == cudaMemoryTypeDevice);
    CHECK(type_of(pinned) == cudaMemoryTypeHost);
    CHECK(type_of(&pageable) == cudaMemoryTypeUnregistered);
    ok(cudaFreeHost(pinned));
  });
}

TEST_CASE("memory runs out at the capacity") {
  isolated([] {
    set_memory_capacity(1000);
    auto* const first = allocate<char>(600);
    void* second = nullptr;
    CHECK(cudaMallocAsync(&second, 600, nullptr) == cudaErrorMemoryAllocation);
    CHECK(ncclMemAlloc(&second, 600) == ncclUnhandledCudaError);
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    ok(cudaMemGetInfo(&free_bytes, &total_bytes));
    CHECK(free_bytes == 400);
    ok(cudaFree(first));
    CHECK(cudaFree(first) == cudaErrorInvalidValue);
    ok(ncclMemAlloc(&second, 600));
    CHECK(counters().live_bytes == 600);
    ok(ncclMemFree(second));
    CHECK(counters().live_bytes == 0);
  });
}

}  // namespace
}  // namespace cuda_double::test
