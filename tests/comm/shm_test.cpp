#include <shardlib/comm/launch.hpp>
#include <shardlib/comm/shm/transport.hpp>

#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>
#include <set>
#include <stdexcept>
#include <thread>
#include <vector>

#include "support/checks.hpp"

namespace {

using namespace std::chrono_literals;
using World = sl::Group<>;

/// Checks the error that `launch` throws, with threads and with processes.
template <class Error>
void check_launch_fails(int ranks, std::function<void(World&)> const& body,
                        std::initializer_list<std::string_view> parts,
                        std::chrono::milliseconds timeout = 60s) {
  for (sl::RanksAs const kind : {sl::RanksAs::threads, sl::RanksAs::processes}) {
    test::check_throws<Error>(
        [&] { sl::launch(ranks, {.ranks_as = kind, .timeout = timeout}, body); }, parts);
  }
}

template <class T>
void reduce_zeros(World& world, std::size_t count) {
  std::vector<T> data(count);
  world.all_reduce(data, data);
}

/// Runs `wait`, and stores whether it threw a RankError that holds `cause`.
void note_error(int& saw, std::string_view cause, std::function<void()> const& wait) {
  try {
    wait();
  } catch (sl::RankError const& error) {
    saw = error.message().find(cause) != std::string_view::npos ? 1 : -1;
    throw;
  }
}

std::size_t open_descriptors() {
  return static_cast<std::size_t>(
      std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {}));
}

}  // namespace

TEST_CASE("ranks that make different calls see both") {
  check_launch_fails<sl::MismatchError>(
      2, [](World& world) { reduce_zeros<float>(world, 4 + world.rank()); },
      {"rank 0 called all_reduce(4 x float32, sum)", "rank 1 called all_reduce(5 x float32, sum)"});
  check_launch_fails<sl::MismatchError>(
      2,
      [](World& world) { (world.rank() == 0 ? reduce_zeros<float> : reduce_zeros<int>)(world, 4); },
      {"4 x float32", "4 x int32"});
  check_launch_fails<sl::MismatchError>(
      3,
      [](World& world) {
        std::vector<float> all(3);
        world.rank() < 2 ? world.all_reduce(all, all) : world.all_gather(std::vector{1.0F}, all);
      },
      {"all_reduce(3 x float32", "rank 2 called all_gather(1 x float32)"});
  check_launch_fails<sl::MismatchError>(
      2, [](World& world) { static_cast<void>(world.allocate<char>(8 + world.rank())); },
      {"allocate(8 bytes)", "allocate(9 bytes)"});
}

TEST_CASE("counts that differ between a sender and its receiver are caught") {
  check_launch_fails<sl::MismatchError>(
      2,
      [](World& world) {
        std::vector<float> data(4 + world.rank());
        world.rank() == 0 ? world.send(data, 1) : world.receive(data, 0);
      },
      {"send(4 x float32, to 1)", "receive(5 x float32, from 0)"});
  check_launch_fails<sl::MismatchError>(
      2,
      [](World& world) {
        std::vector<float> out(9);
        std::vector<sl::Index> const sends{2, 2};
        std::vector<sl::Index> const receives{2 + world.rank(), 2};
        world.all_to_all(std::vector<float>(4), sends, out, receives);
      },
      {"rank 0 sends 2 elements to rank 1, which expects 3"});
}

TEST_CASE("a rank that throws is named by the others, in any group") {
  test::SharedArray<int> const saw{3};
  check_launch_fails<sl::RankError>(
      3,
      [&](World& world) {
        auto const pair = world.split(world.rank() % 2);
        if (world.rank() == 1) throw std::logic_error{"bad batch"};
        note_error(saw[world.rank()], "rank 1 failed: bad batch",
                   [&] { world.rank() == 0 && pair ? pair->barrier() : world.barrier(); });
      },
      {"rank 1 failed: bad batch"});
  CHECK(std::vector(saw.begin(), saw.end()) == std::vector{1, 0, 1});
  check_launch_fails<sl::ShapeError>(2, [](World&) { sl::Shape{-1}; }, {"failed: the shape [-1]"});
}

TEST_CASE("a call that only one rank makes names those that left") {
  check_launch_fails<sl::RankError>(2,
                                    [](World& world) {
                                      if (world.rank() == 0) world.host().agree("save", "");
                                    },
                                    {"rank 1 finished without joining save"});
}

TEST_CASE("a timeout names the call and every absent rank") {
  test::SharedArray<std::atomic<int>> const timeouts{1};
  check_launch_fails<sl::TimeoutError>(
      4,
      [&](World& world) {
        int const before = timeouts[0];
        world.barrier();
        while (world.rank() % 2 == 1 && timeouts[0] == before) std::this_thread::sleep_for(5ms);
        try {
          reduce_zeros<float>(world, 3);
        } catch (sl::TimeoutError const&) {
          ++timeouts[0];
          throw;
        }
      },
      {"waited 1 s in all_reduce(3 x float32, sum) for ranks 1, 3"}, 1s);
  CHECK(timeouts[0] == 8);
}

TEST_CASE("after a timeout, each rank prints its last calls") {
  test::ScratchFolder const scratch;
  std::filesystem::path const log = scratch.path() / "errors";
  auto const body = [&](World& world) {
    if (std::freopen(log.c_str(), "a", stderr) == nullptr) return;
    std::setvbuf(stderr, nullptr, _IONBF, 0);
    for (int count = 1; count <= 10; ++count) reduce_zeros<float>(world, count);
    while (world.rank() == 1 && file_size(log) == 0) std::this_thread::sleep_for(5ms);
    world.barrier();
  };
  test::check_throws<sl::TimeoutError>([&] { sl::launch(2, {sl::RanksAs::processes, 1s}, body); },
                                       {"barrier"});
  std::string text;
  std::getline(std::ifstream{log}, text, '\0');
  test::check_message(text, {"rank 0, the newest last:\n  rank 0: all_reduce(4 x",
                             "rank 1: all_reduce(10 x", "rank 0: barrier\n"});
}

TEST_CASE("a killed rank is named, and a rank that never waits again is ended") {
  test::SharedArray<int> const saw{1};
  auto const body = [&](World& world) {
    auto const data = world.allocate<float>(100'000);
    world.barrier();
    if (world.rank() == 1) std::raise(SIGKILL);
    while (world.rank() == 2) ::pause();
    note_error(saw[0], "rank 1", [&] { world.all_reduce(data, data); });
  };
  std::size_t const descriptors = open_descriptors();
  test::check_throws<sl::RankError>(
      [&] { sl::launch(3, {.ranks_as = sl::RanksAs::processes}, body); }, {"rank 1"});
  CHECK(saw[0] == 1);
  CHECK(open_descriptors() == descriptors);
  CHECK(::waitpid(-1, nullptr, WNOHANG) == -1);
}

TEST_CASE("ranks notice a death with nobody supervising them") {
  using namespace sl::detail;
  Descriptor file = create_memory_file(sizeof(Board));
  std::string const name = random_job_name();
  pid_t const child = ::fork();
  int const rank = child == 0 ? 1 : 0;
  auto const transport = ShmTransport::world(
      std::make_shared<ProcessJob>(std::move(file), name, rank, JobSettings{2, 60s, true, 0}));
  transport->barrier({}, nullptr);
  if (child == 0) ::_exit(0);
  test::check_throws<sl::RankError>([&] { transport->barrier({}, nullptr); },
                                    {"rank 1 died while rank 0 was in barrier"});
  ::waitpid(child, nullptr, 0);
}

TEST_CASE("a stray connection does not hold up a descriptor") {
  using namespace sl::detail;
  std::string const name = random_job_name();
  DescriptorSocket socket{name};
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  auto const length = offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, 100);
  Descriptor const stray{::socket(AF_UNIX, SOCK_STREAM, 0)};
  REQUIRE(::connect(stray.get(), reinterpret_cast<sockaddr*>(&address),
                    static_cast<socklen_t>(length)) == 0);
  REQUIRE(DescriptorSocket::send(name, create_memory_file(123)));
  Descriptor file;
  for (int attempt = 0; attempt < 5 && !file; ++attempt) file = socket.receive(100ms);
  CHECK(::lseek(file.get(), 0, SEEK_END) == 123);
}

TEST_CASE("too little memory is an error on every rank, with the needed and free bytes") {
  check_launch_fails<sl::OutOfMemoryError>(
      2, [](World& world) { static_cast<void>(world.allocate<char>(sl::Index{1} << 45)); },
      {"(64.0 TiB) of host memory", "are free"});
}

TEST_CASE("shared memory is in no file system, so none limits it and a kill leaves nothing") {
  auto const shared_mappings = [] {
    std::set<std::string> found;
    std::ifstream maps{"/proc/self/maps"};
    for (std::string line; std::getline(maps, line);) {
      if (line.find(" rw-s ") != std::string::npos) found.insert(line);
    }
    return found;
  };
  std::set const inherited = shared_mappings();
  sl::launch(4, {.ranks_as = sl::RanksAs::processes}, [&](World& world) {
    auto const data = world.allocate<float>(1 << 20);
    world.all_reduce(data, data);
    test::reporting_failed_checks([&] {
      std::set own = shared_mappings();
      std::erase_if(own, [&](std::string const& line) { return inherited.contains(line); });
      CHECK(!own.empty());
      for (std::string const& line : own) test::check_message(line, {" /memfd:"});
    });
  });
}

TEST_CASE("a buffer stays readable while any rank holds its own, and is then given back") {
  sl::launch(2, [](World& world) {
    auto data = world.allocate<int>(5000);
    std::ranges::fill(data, 7);
    if (world.rank() == 0) data = {};
    for (int i = 0; i < 3; ++i) static_cast<void>(world.allocate<int>(5000));
    std::vector<int> copy(5000);
    world.rank() == 0 ? world.broadcast(copy, 1) : world.broadcast(data, 1);
    if (world.rank() == 0) CHECK(copy == std::vector<int>(5000, 7));
  });
  sl::launch(2, {.ranks_as = sl::RanksAs::processes}, [](World& world) {
    test::reporting_failed_checks([&] {
      for (int i = 0; i < 20; ++i) static_cast<void>(world.allocate<char>(4 << 20));
      CHECK(sl::detail::read_number("/proc/self/status", "RssShmem:").value_or(0) < 20 << 10);
    });
  });
}

TEST_CASE("twenty elements pass through a limit of seven a call") {
  for (bool const zero_copy : {true, false}) {
    sl::launch(3, {.zero_copy = zero_copy, .chunk_bytes = 7 * sizeof(double)}, [](World& world) {
      std::vector<double> data(60);
      std::iota(data.begin(), data.end(), world.rank());
      std::vector<double> own(20);
      world.reduce_scatter(data, own);
      world.all_gather(own, data);
      for (int i = 0; i < 60; ++i) CHECK(data[i] == 3 * i + 3);
      world.all_reduce(data, data);
      for (int i = 0; i < 60; ++i) CHECK(data[i] == 9 * i + 9);
    });
  }
}

TEST_CASE("buffers can be rewritten the moment a call returns, whoever is slow") {
  // Two jobs at once, which must not meet either.
  auto const job = [](int ranks) {
    sl::launch(ranks, {.chunk_bytes = 4096}, [](World& world) {
      std::mt19937 own{static_cast<unsigned>(world.rank())};
      auto const shared = world.allocate<int>(3000);
      std::vector<int> adopted(3000);
      std::vector<int> sums(3000);
      for (int round = 0; round < 200; ++round) {
        if (own() % 16 == 0) std::this_thread::sleep_for(200us);
        std::span const data{own() % 4 == 0 ? adopted.data() : shared.data(), sums.size()};
        std::ranges::fill(data, round);
        world.all_reduce(data, sums);
        CHECK(std::ranges::count(sums, round * world.size()) == 3000);
      }
    });
  };
  std::thread other{job, 3};
  job(5);
  other.join();
}

TEST_CASE("launch refuses a bad number of ranks") {
  test::check_throws<sl::UsageError>([] { sl::launch(0, [](World&) {}); },
                                     {"0 ranks", "1 to 1024"});
}
