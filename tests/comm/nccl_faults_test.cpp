#include <shardlib/comm/nccl.hpp>

#include <chrono>
#include <csignal>
#include <vector>

#include "cuda_double/control.hpp"
#include "support/harness.hpp"

// On the double only, which can make NCCL fail on demand.

namespace {

using namespace std::chrono_literals;
using test::check_throws;
using test::Group;

void reduce_and_wait(Group const& world, sl::Index count, std::string_view label = {}) {
  auto const data = test::upload(world, std::vector<float>(static_cast<std::size_t>(count)));
  world.all_reduce(data, data, {.label = label}, world.stream());
  world.barrier(world.stream());
  world.synchronize(world.stream());
}

void in_a_process(std::function<void()> const& body) {
  sl::launch(1, {.ranks_as = sl::RanksAs::processes},
             [&](sl::Group<>&) { test::reporting_failed_checks(body); });
}

}  // namespace

TEST_CASE("a stalled peer is a timeout that names the call that never ended") {
  auto const body = [](Group& world) {
    auto const part = world.split(0);
    reduce_and_wait(world, 4, "fine");
    if (world.rank() == 1) cuda_double::stall_collectives();
    reduce_and_wait(world, 4, "stuck");
  };
  check_throws<sl::TimeoutError>([&] { sl::launch_cuda(2, {.timeout = 2s}, body); },
                                 {"waited 2 s for all_reduce(4 x float32, sum) for 'stuck'"});
}

TEST_CASE("an error from any NCCL call, or from none, reaches every rank") {
  auto const work = [](Group& world) {
    auto const data = world.allocate<float>(1000);
    world.all_reduce<sl::Ordered>(data, data, {}, world.stream());
    reduce_and_wait(world.split(0).value_or(world), 4);
    reduce_and_wait(world, 4);
  };
  for (int call = 1; call < 40; ++call) {
    CAPTURE(call);
    auto const body = [&](Group& world) {
      if (world.rank() == 1) cuda_double::fail_nccl_call(call, ncclSystemError);
      for (int i = 0; i < 2; ++i) work(world);
      world.host().agree("the end", "");
    };
    check_throws<sl::TransportError>(
        [&] { sl::launch_cuda(2, {.timeout = 20s, .register_buffers = false}, body); },
        {"rank 1 failed: NCCL failed", "NCCL_DEBUG"});
  }
  auto const break_link = [](Group& world) {
    if (world.rank() == 0) cuda_double::raise_async_error(ncclRemoteError);
    reduce_and_wait(world, 4);
  };
  check_throws<sl::TransportError>([&] { sl::launch_cuda(2, break_link); },
                                   {"NCCL failed", "remote"});
}

TEST_CASE("with check_calls, ranks that differ see both calls") {
  auto const body = [](Group& world) { reduce_and_wait(world, 4 + world.rank()); };
  check_throws<sl::MismatchError>([&] { sl::launch_cuda(2, {.check_calls = true}, body); },
                                  {"4 x float32", "5 x float32"});
}

TEST_CASE("a killed rank ends the others' waits") {
  test::SharedArray<int> const noticed{1};
  auto const body = [&](Group& world) {
    if (world.rank() == 1) std::raise(SIGKILL);
    check_throws<sl::RankError>([&] { reduce_and_wait(world, 4); }, {"rank 1"});
    noticed[0] = 1;
  };
  check_throws<sl::RankError>([&] { sl::launch_cuda(2, body); }, {"rank 1 was killed"});
  CHECK(noticed[0] == 1);
}

TEST_CASE("a failure aborts a borrowed communicator, keeps buffers in flight, and lasts") {
  in_a_process([] {
    ncclUniqueId id{};
    ncclComm_t comm = nullptr;
    CHECK(ncclGetUniqueId(&id) == ncclSuccess);
    CHECK(ncclCommInitRank(&comm, 1, id, 0) == ncclSuccess);
    {
      Group const world = sl::borrow_nccl(comm);
      auto const data = world.allocate<char>(4 << 20);
      cuda_double::fail_nccl_call(1, ncclInternalError);
      for (int again = 0; again < 2; ++again) {
        check_throws<sl::TransportError>([&] { world.broadcast(data, 0, world.stream()); },
                                         {"ncclBroadcast"});
      }
    }
    CHECK(comm == nullptr);
    CHECK(cuda_double::counters().live_bytes == 4 << 20);
  });
}

TEST_CASE("large buffers are registered, and a group that ends well frees everything") {
  in_a_process([] {
    ncclUniqueId id{};
    CHECK(ncclGetUniqueId(&id) == ncclSuccess);
    {
      Group const world = sl::nccl_group(id, 0, 1);
      auto const small = world.allocate<char>(1000);
      auto const large = world.allocate<char>(4 << 20);
      CHECK(cuda_double::counters().registrations == 1);
      sl::Cuda::zero(large.data(), large.bytes(), world.stream());
    }
    CHECK(cudaDeviceSynchronize() == cudaSuccess);
    CHECK(cuda_double::counters().registrations == 0);
    CHECK(cuda_double::counters().live_bytes == 0);
  });
}

TEST_CASE("if one rank cannot have registered memory, none uses it") {
  test::once_on_ranks(2, [](Group& world) {
    if (world.rank() == 1) cuda_double::fail_nccl_call(2, ncclUnhandledCudaError);  // ncclMemAlloc
    auto const data = world.allocate<char>(4 << 20);
    world.synchronize(world.stream());
    CHECK(data.data() != nullptr);
    CHECK(cuda_double::counters().registrations == 0);
  });
}

TEST_CASE("a machine without enough GPUs says so") {
  in_a_process([] {
    cuda_double::set_device_count(0);
    check_throws<sl::DeviceError>([] { sl::nccl_group(ncclUniqueId{}, 0, 1); },
                                  {"no CUDA device", "Cpu"});
  });
  check_throws<sl::DeviceError>([] { sl::launch_cuda(9, [](Group&) {}); },
                                {"rank 8 failed: there is no GPU 8"});
}

TEST_CASE("the watchdog ends a process that is stuck in a call, and no other") {
  auto const guard_a_sleep = [](std::chrono::milliseconds limit) {
    sl::detail::Watchdog watchdog;
    watchdog.guard("sleep", {}, limit, [] { return ::usleep(400'000); });
    ::usleep(200'000);
  };
  check_throws<sl::RankError>([&] { in_a_process([&] { guard_a_sleep(10ms); }); },
                              {"exited with status 1"});
  in_a_process([&] { guard_a_sleep(60s); });
}

TEST_CASE("the watchdog ends a process that blocks elsewhere behind a stuck collective") {
  auto const block_after_a_barrier = [](bool stalls) {
    sl::launch_cuda(1, {.timeout = 250ms}, [&](Group& world) {
      if (stalls) cuda_double::stall_collectives();
      world.barrier(world.stream());
      if (!stalls) world.synchronize(world.stream());
      ::usleep(stalls ? 20'000'000 : 800'000);
    });
  };
  check_throws<sl::RankError>([&] { block_after_a_barrier(true); }, {"exited with status 1"});
  block_after_a_barrier(false);
}

TEST_CASE("memory that was let go counts as free, and the per-thread stream is refused") {
  test::once_on_ranks(1, [](Group& world) {
    std::size_t const free = sl::detail::free_device_memory();
    static_cast<void>(world.allocate<float>(1 << 20));
    CHECK_NOTHROW(state_of(world).transport->require_memory("all of it", free - (1 << 20)));
    check_throws<sl::UsageError>([&] { world.barrier(cudaStreamPerThread); },
                                 {"cudaStreamPerThread"});
  });
}
