#include <cstdlib>
#include <thread>

#include "cuda_double/self_test/harness.hpp"

namespace cuda_double::test {
namespace {

enum class Omit { nothing, wait_for_data, wait_for_buffer };

/// A producer fills two buffers in turn and a consumer adds them up. Says whether the sum is right.
bool pipeline_is_right(Omit omit, std::function<void(cudaStream_t, cudaStream_t)> const& arrange) {
  int* const buffers = upload<int>({0, 0});
  int* const sum = upload<int>({0});
  cudaStream_t producer = new_stream();
  cudaStream_t consumer = new_stream();
  cudaEvent_t consumed[2];
  for (cudaEvent_t& event : consumed) ok(cudaEventCreate(&event));
  arrange(producer, consumer);
  for (int item = 1; item <= 10; ++item) {
    int* const buffer = buffers + item % 2;
    if (omit != Omit::wait_for_buffer) ok(cudaStreamWaitEvent(producer, consumed[item % 2]));
    launch(producer, [=] { *buffer = 1 << item; });
    if (omit != Omit::wait_for_data) order(producer, consumer);
    launch(consumer, [=] { *sum += *buffer; });
    ok(cudaEventRecord(consumed[item % 2], consumer));
  }
  bool const right = download(sum, 1, consumer)[0] == 2046;
  ok(cudaStreamDestroy(producer));
  ok(cudaStreamDestroy(consumer));
  ok(cudaDeviceSynchronize());
  return right;
}

auto under(Schedule schedule, std::uint64_t seed = 0) {
  return [=](cudaStream_t, cudaStream_t) { set_schedule(schedule, seed); };
}

void starve_producer(cudaStream_t producer, cudaStream_t) { starve(producer); }
void starve_consumer(cudaStream_t, cudaStream_t) { starve_by_index(streams_created() - 1); }

int random_failures(Omit omit) {
  int failures = 0;
  for (int seed = 0; seed < 40; ++seed) {
    if (!pipeline_is_right(omit, under(Schedule::random, seed))) ++failures;
  }
  return failures;
}

TEST_CASE("a pipeline with all its waits is right under every schedule") {
  isolated([] {
    CHECK(pipeline_is_right(Omit::nothing, under(Schedule::lazy)));
    CHECK(pipeline_is_right(Omit::nothing, under(Schedule::eager)));
    CHECK(pipeline_is_right(Omit::nothing, starve_producer));
    CHECK(pipeline_is_right(Omit::nothing, starve_consumer));
    CHECK(random_failures(Omit::nothing) == 0);
  });
}

TEST_CASE("a read that does not wait for its write gets wrong data") {
  isolated([] {
    CHECK_FALSE(pipeline_is_right(Omit::wait_for_data, under(Schedule::lazy)));
    CHECK_FALSE(pipeline_is_right(Omit::wait_for_data, starve_producer));
    CHECK(random_failures(Omit::wait_for_data) >= 10);
  });
}

TEST_CASE("a buffer that is reused early gives wrong data") {
  isolated([] {
    CHECK_FALSE(pipeline_is_right(Omit::wait_for_buffer, starve_consumer));
    CHECK(random_failures(Omit::wait_for_buffer) >= 10);
  });
}

TEST_CASE("the lazy schedule runs only what is waited for, even on a destroyed stream") {
  isolated([] {
    set_schedule(Schedule::lazy);
    cudaStream_t wanted = new_stream();
    cudaStream_t other = new_stream();
    std::string ran;
    launch(other, [&] { ran += "other "; });
    launch(wanted, [&] { ran += inside_double() ? "wanted " : "outside "; });
    ok(cudaStreamDestroy(other));
    CHECK(ran.empty());
    ok(cudaStreamQuery(wanted));
    CHECK(ran == "wanted ");
    ok(cudaDeviceSynchronize());
    CHECK(ran == "wanted other ");
    CHECK(cudaStreamQuery(other) == cudaErrorInvalidResourceHandle);
    CHECK_FALSE(inside_double());
  });
}

TEST_CASE("the null stream orders blocking streams and no others") {
  isolated([] {
    set_schedule(Schedule::lazy);
    cudaStream_t blocking = nullptr;
    ok(cudaStreamCreate(&blocking));
    std::string ran;
    launch(new_stream(), [&] { ran += 'x'; });
    launch(blocking, [&] { ran += 'a'; });
    launch(nullptr, [&] { ran += 'b'; });
    launch(blocking, [&] { ran += 'c'; });
    ok(cudaStreamSynchronize(blocking));
    CHECK(ran == "abc");
  });
}

TEST_CASE("virtual time follows dependencies and not the schedule") {
  for (Schedule const schedule : {Schedule::lazy, Schedule::eager, Schedule::random}) {
    on_ranks(2, [=](Rank const& self) {
      set_schedule(schedule);
      set_collective_cost([](std::size_t bytes) { return static_cast<double>(bytes); });
      ncclComm_t comm = self.connect();
      auto* const data = allocate<char>(4);
      cudaStream_t compute = new_stream();
      cudaStream_t side = new_stream();
      cudaEvent_t events[2];
      for (cudaEvent_t& event : events) ok(cudaEventCreate(&event));

      ok(cudaEventRecord(events[0], compute));
      occupy(compute, 1);
      order(compute, side);
      ok(ncclAllGather(data + 2 * self.rank, data, 2, ncclInt8, comm, side));
      occupy(compute, 2);
      CHECK(finish_time(compute) == 3);
      CHECK(finish_time(side) == 5);
      ok(ncclAllReduce(data, data, 1, ncclInt8, ncclSum, comm, compute));
      ok(cudaEventRecord(events[1], compute));
      ok(cudaEventSynchronize(events[1]));
      float milliseconds = 0;
      ok(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
      CHECK(milliseconds == 6000);
    });
  }
}

TEST_CASE("the environment sets up the machine") {
  isolated([] {
    setenv("CUDA_DOUBLE_SCHEDULE", "eager", 1);
    setenv("CUDA_DOUBLE_DEVICES", "2", 1);
    setenv("CUDA_DOUBLE_MEMORY", "1000", 1);
    bool ran = false;
    launch(new_stream(), [&] { ran = true; });
    CHECK(ran);
    cudaDeviceProp properties{};
    ok(cudaGetDeviceProperties(&properties, 1));
    CHECK(properties.totalGlobalMem == 1000);
    CHECK(cudaSetDevice(2) == cudaErrorInvalidDevice);
    CHECK(cudaGetLastError() == cudaErrorInvalidDevice);
    ok(cudaGetLastError());
    set_device_count(0);
    int devices = -1;
    CHECK(cudaGetDeviceCount(&devices) == cudaErrorNoDevice);
    CHECK(devices == 0);
  });
}

TEST_CASE("a host wait is counted when the host blocks, whatever the schedule has run") {
  for (Schedule const schedule : {Schedule::lazy, Schedule::eager, Schedule::random}) {
    isolated([=] {
      set_schedule(schedule);
      cudaStream_t first = new_stream();
      cudaStream_t second = new_stream();
      cudaEvent_t event = nullptr;
      ok(cudaEventCreate(&event));
      int* const data = allocate<int>(4);
      auto const waits = [&](auto const& host) {
        launch(first, [] {});
        ok(cudaEventRecord(event, first));
        return cost_of(host).host_waits;
      };
      auto const poll = [](auto query, auto handle) {
        while (query(handle) == cudaErrorNotReady) {
        }
      };
      CHECK(waits([&] { CHECK(cudaEventQuery(event) == cudaErrorNotReady); }) == 0);
      CHECK(waits([&] { poll(cudaEventQuery, event); }) == 1);
      CHECK(waits([&] { poll(cudaStreamQuery, first), ok(cudaEventSynchronize(event)); }) == 1);
      CHECK(waits([&] { ok(cudaEventSynchronize(event)), download(data, 4, first); }) == 2);
      CHECK(waits([&] {
              order(first, second);
              ok(cudaStreamSynchronize(second));
              ok(cudaStreamSynchronize(first));  // The other wait has covered it.
            }) == 1);
      std::vector const rows(4, 0);
      CHECK(waits([&] {
              ok(cudaMemcpy2DAsync(data, 8, rows.data(), 8, 4, 2, cudaMemcpyDefault, first));
            }) == 1);
    });
  }
}

TEST_CASE("two threads can call at once") {
  isolated([] {
    int* const total = upload<int>({0});
    auto const add = [=] {
      for (int i = 0; i < 500; ++i) launch(nullptr, [=] { ++*total; });
      ok(cudaDeviceSynchronize());
    };
    std::thread second{add};
    add();
    second.join();
    CHECK(download(total, 1, nullptr)[0] == 1000);
    CHECK(counters().launches == 1000);
  });
}

}  // namespace
}  // namespace cuda_double::test
