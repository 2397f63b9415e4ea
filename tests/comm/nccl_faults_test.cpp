#include <shardlib/comm/nccl.hpp>
#include <shardlib/comm/watchdog.hpp>
#include <shardlib/device/cuda_stopwatch.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/transfer.hpp>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <thread>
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

/// What the ranks that `work` launches write to their standard error, once they call `redirect`.
std::string errors_of(std::function<void(std::function<void()> const& redirect)> const& work) {
  test::ScratchFolder const scratch;
  std::filesystem::path const log = scratch.path() / "errors";
  work([&] {
    if (std::freopen(log.c_str(), "a", stderr) != nullptr) std::setvbuf(stderr, nullptr, _IONBF, 0);
  });
  std::string text;
  std::getline(std::ifstream{log}, text, '\0');
  return text;
}

Group lone_gpu() { return sl::nccl_group(sl::detail::new_nccl_id(), 0, 1); }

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

TEST_CASE("a trainer that fails in a hand-over leaves a server its old weights, or none to use") {
  enum Outcome : std::uint8_t { unknown, old_weights, refuses, new_weights, mixed };
  test::SharedArray<Outcome> const outcomes{16};
  for (int call = 1; call < 16 && outcomes[call - 1] != new_weights; ++call) {
    auto const body = [&](Group& world) {
      bool const trains = world.rank() == 0;
      auto tensor = sl::full<float>(world, sl::ChunkSpec{0, {world.size() - 1}}, {32}, 9);
      auto const fresh = sl::ones<float>(world, sl::ChunkSpec{0, {0}}, {32});
      sl::Transfer transfer{world, fresh, tensor, {256}};
      if (trains) cuda_double::fail_nccl_call(call, ncclSystemError);
      sl::Scope const look{[&] {
        if (trains) return;
        outcomes[call] = refuses;
        sl::detail::ignoring_errors([&] {
          std::vector<float> values(32);
          cudaMemcpy(values.data(), tensor.local_shards()[0].view.data(), 128, cudaMemcpyDefault);
          auto const all_are = [&](float value) { return std::ranges::count(values, value) == 32; };
          outcomes[call] = all_are(9) ? old_weights : all_are(1) ? new_weights : mixed;
        });
      }};
      transfer.run(world.stream());
      world.synchronize(world.stream());
    };
    sl::detail::ignoring_errors([&] { sl::launch_cuda(2, {.timeout = 20s}, body); });
  }
  CHECK(outcomes[1] == old_weights);
  CHECK(std::ranges::count(outcomes, refuses) > 0);
  CHECK(std::ranges::count(outcomes, new_weights) == 1);
  CHECK(std::ranges::count(outcomes, mixed) == 0);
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
  auto const body = [](sl::Group<>& host) {
    ncclUniqueId id{};
    ncclComm_t comm = nullptr;
    if (host.rank() == 0) CHECK(ncclGetUniqueId(&id) == ncclSuccess);
    sl::Cuda::set_device(host.rank());
    CHECK(ncclCommInitRank(&comm, 2, host.host().all_gather("the id", id).front(), host.rank()) ==
          ncclSuccess);
    {
      Group const world = sl::borrow_nccl(comm);
      auto const data = world.allocate_symmetric<char>(4 << 20);
      host.barrier();
      cuda_double::fail_nccl_call(1, ncclInternalError);
      for (int again = 0; again < 2; ++again) {
        check_throws<sl::TransportError>([&] { world.broadcast(data, 0, world.stream()); },
                                         {"ncclBroadcast"});
      }
    }
    CHECK(comm == nullptr);
    CHECK(cuda_double::counters().live_bytes == 4 << 20);
  };
  sl::launch(2, {sl::RanksAs::processes},
             [&](sl::Group<>& host) { test::reporting_failed_checks([&] { body(host); }); });
}

TEST_CASE("large buffers are registered, and a group that ends well frees everything") {
  in_a_process([] {
    ncclUniqueId id{};
    CHECK(ncclGetUniqueId(&id) == ncclSuccess);
    {
      Group const world = sl::nccl_group(id, 0, 1);
      auto const small = world.allocate_symmetric<char>(1000);
      auto const callers = world.allocate<char>(4 << 20);  // ranks may pass it at any offsets
      auto const large = world.allocate_symmetric<char>(4 << 20);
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
    auto const data = world.allocate_symmetric<char>(4 << 20);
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
  auto const block_after_a_barrier = [](bool stalls, std::function<void()> const& redirect) {
    // The other rank waits longer, so that it is rank 0 that reports.
    sl::launch(2, {sl::RanksAs::processes}, [&](sl::Group<>& host) {
      Group const world =
          sl::nccl_group(host, {.device = host.rank(), .timeout = host.rank() == 0 ? 500ms : 60s});
      if (world.rank() == 0) redirect();
      reduce_and_wait(world, 7);
      if (stalls) cuda_double::stall_collectives();
      world.barrier(world.stream());
      if (!stalls) world.synchronize(world.stream());
      ::usleep(stalls ? 3'000'000 : 1'500'000);
    });
  };
  std::string const errors = errors_of([&](auto const& redirect) {
    check_throws<sl::RankError>([&] { block_after_a_barrier(true, redirect); },
                                {"exited with status 1"});
  });
  test::check_message(errors, {"rank 0: all_reduce(7 x float32, sum)\n  rank 0: barrier\n",
                               "barrier is stuck past its deadline"});
  block_after_a_barrier(false, [] {});
}

TEST_CASE("a rank that waits in vain for NCCL to start gives its own number") {
  auto const start_alone = [](auto const& redirect) {
    in_a_process([&] {
      redirect();
      check_throws<sl::TimeoutError>(
          [] { sl::nccl_group(sl::detail::new_nccl_id(), 1, 2, {.timeout = 50ms}); }, {"start"});
    });
  };
  test::check_message(errors_of(start_alone), {"rank 1: the start of NCCL"});
}

TEST_CASE("memory that was let go counts as free, and the per-thread stream is refused") {
  test::once_on_ranks(1, [](Group& world) {
    std::size_t const free = sl::detail::free_device_memory();
    for (int size : {1 << 20, 1 << 17}) {  // registered, and from the pool
      static_cast<void>(world.allocate_symmetric<float>(size));
      CHECK_NOTHROW(world.require_memory("all of it", free - (1 << 16)));
    }
    check_throws<sl::UsageError>([&] { world.barrier(cudaStreamPerThread); },
                                 {"cudaStreamPerThread"});
  });
}

TEST_CASE("blocking communicators leave no call to a thread, and a stalled one still times out") {
  auto const body = [](Group& world) {
    Group const part = world.split(0).value_or(world);
    auto const data = test::upload(world, std::vector{1.0F + static_cast<float>(world.rank())});
    part.all_reduce(data, data, {}, world.stream());
    test::reporting_failed_checks([&] {
      CHECK(test::download(world, data)[0] == 3);
      CHECK(cuda_double::counters().nccl_threads == 0);
    });
    if (world.rank() == 1) cuda_double::stall_collectives();
    reduce_and_wait(part, 4, "stuck");
  };
  check_throws<sl::TimeoutError>(
      [&] { sl::launch_cuda(2, {.timeout = 2s, .blocking = true}, body); }, {"'stuck'"});
  test::once_on_ranks(2, [](Group& world) {
    reduce_and_wait(world, 1);
    CHECK(cuda_double::counters().nccl_threads > 0);
  });
}

TEST_CASE("an old NCCL is refused, and a new one's word for a shared GPU is understood") {
  in_a_process([] {
    cuda_double::set_nccl_version(22705);
    check_throws<sl::UsageError>(lone_gpu, {"22705", "NCCL 2.27.6"});
  });
  auto const share_a_gpu = [](sl::Group<>& host) {
    cuda_double::set_nccl_version(23007);
    sl::nccl_group(host, {.device = 0});
  };
  check_throws<sl::UsageError>([&] { sl::launch(2, {sl::RanksAs::processes}, share_a_gpu); },
                               {"two ranks are on one GPU", "Multiple Ranks"});
}

TEST_CASE("a communicator is not touched again after ncclCommDestroy, even if that failed") {
  in_a_process([] {
    {
      Group const world = lone_gpu();
      cuda_double::fail_nccl_call(2, ncclSystemError);  // ncclCommFinalize is the first
    }
    CHECK(std::string{ncclGetLastError(nullptr)} == "injected failure in ncclCommDestroy");
  });
}

TEST_CASE("calls on two communicators and two streams run in the order of their issue") {
  test::once_on_ranks(2, [](Group& world) {
    Group const twin = world.split(0).value_or(world);
    sl::Cuda::Stream const other;
    cuda_double::occupy(world.stream().get(), 5);
    world.barrier(world.stream());
    twin.barrier(other);
    CHECK(cuda_double::finish_time(other.get()) >= 5);
    world.synchronize(other);
  });
}

TEST_CASE("a group may end while its barrier is queued") {
  test::once_on_ranks(2, [](Group& world) {
    cuda_double::starve(world.stream().get());
    world.split(0).value_or(world).barrier(world.stream());
    world.synchronize(world.stream());
    CHECK(cudaGetLastError() == cudaSuccess);
  });
}

TEST_CASE("a group of one makes no call of NCCL's, and a launch leaves the environment alone") {
  in_a_process([] {
    ::unsetenv("NCCL_SOCKET_IFNAME");
    sl::launch_cuda(1, [](Group& world) {
      reduce_and_wait(world, 5);
      if (cuda_double::counters().collectives != 0 || std::getenv("NCCL_SOCKET_IFNAME") != nullptr)
        throw std::logic_error{"it did"};
    });
  });
}

TEST_CASE("a thread that frees another GPU's memory keeps its own GPU") {
  test::once_on_ranks(1, [](Group& world) {
    auto const before = cuda_double::counters().live_bytes;
    std::optional memory = world.allocate<char>(1000);
    sl::Cuda::set_device(1);
    memory.reset();
    CHECK((sl::Cuda::device() == 1 && cuda_double::counters().live_bytes == before));
    sl::Cuda::set_device(0);
  });
}

TEST_CASE("a thread whose current GPU is another cannot allocate") {
  test::once_on_ranks(1, [](Group& world) {
    sl::Cuda::set_device(1);
    check_throws<sl::UsageError>([&] { return world.allocate<char>(4 << 20); },
                                 {"is on GPU 0", "current one is 1"});
    sl::Cuda::set_device(0);
  });
}

TEST_CASE("another thread may let go of registered buffers while the group is in use") {
  test::once_on_ranks(1, [](Group& world) {
    std::vector<decltype(world.allocate<char>(0))> buffers;
    std::generate_n(std::back_inserter(buffers), 16, [&] { return world.allocate<char>(2 << 20); });
    std::thread consumer{[&] { buffers.clear(); }};
    for (int i = 0; i < 100; ++i) world.synchronize(world.stream());
    consumer.join();
    world.synchronize(world.stream());
    CHECK(cuda_double::counters().registrations == 0);
  });
}

TEST_CASE("a short span an hour into a trace keeps its length") {
  in_a_process([] {
    sl::Cuda::Stream const stream;
    sl::detail::StopwatchOf<sl::Cuda> stopwatch;
    for (double const seconds : {0.0, 3600.0, 10e-6}) {
      cuda_double::occupy(stream.get(), seconds);
      stopwatch.mark(stream.native());
    }
    stream.synchronize();
    double const start = stopwatch.microseconds_at(1);
    CHECK(start == doctest::Approx(3.6e9));
    CHECK(stopwatch.microseconds_at(2) - start == doctest::Approx(10).epsilon(0.01));
  });
}
