#include <shardlib/comm/mpi.hpp>

#include <algorithm>
#include <numeric>
#include <thread>
#include <vector>

#include "parallel/pipeline_relay.hpp"
#include "support/harness.hpp"

// MPI lets a program stand between itself and any function, whose own name then starts with P.

namespace {

int largest_gather = 0;
bool pretend_funneled = false;

}  // namespace

int MPI_Iallgather(void const* in, int in_count, MPI_Datatype in_type, void* out, int count,
                   MPI_Datatype type, MPI_Comm comm, MPI_Request* request) {
  int ranks = 0;
  MPI_Comm_size(comm, &ranks);
  largest_gather = std::max(largest_gather, ranks * count);
  return PMPI_Iallgather(in, in_count, in_type, out, count, type, comm, request);
}

int MPI_Query_thread(int* level) {
  int const status = PMPI_Query_thread(level);
  if (pretend_funneled) *level = MPI_THREAD_FUNNELED;
  return status;
}

TEST_CASE("the limit on a message holds for the whole of a gather") {
  sl::Group<> const world = sl::mpi_group({.max_message_bytes = 1000});
  largest_gather = 0;
  for (int const count : {50, 51}) {
    std::vector<int> const own(count, world.rank());
    std::vector<int> all(count * world.size());
    world.all_gather(own, all);
    CHECK(all.back() == world.size() - 1);
  }
  CHECK(largest_gather == 1000);
}

TEST_CASE("another thread may use a group only if MPI's thread level lets it") {
  sl::Group<> const serialized = sl::mpi_group();
  std::thread{[&] { CHECK_NOTHROW(serialized.barrier()); }}.join();
  pretend_funneled = true;
  sl::Group<> const funneled = sl::borrow_mpi(MPI_COMM_WORLD);
  pretend_funneled = false;
  std::thread{[&] {
    test::check_throws<sl::UsageError>([&] { funneled.barrier(); }, {"MPI_THREAD_SERIALIZED"});
  }}.join();
  funneled.barrier();
}

TEST_CASE("a borrowed communicator stays the caller's, and messages are cut at the limit") {
  test::once_on_ranks(5, [](test::Group& /*world*/) {
    sl::Group<> const group = sl::borrow_mpi(MPI_COMM_WORLD, {.max_message_bytes = 7});
    int const next = (group.rank() + 1) % group.size();
    int own_message = group.rank();
    MPI_Request pending = MPI_REQUEST_NULL;
    MPI_Isend(&own_message, 1, MPI_INT, next, 0, MPI_COMM_WORLD, &pending);

    std::vector<float> values(20);
    std::iota(values.begin(), values.end(), 0.0F);
    std::vector<float> parts(4);
    group.reduce_scatter<sl::Native>(values, parts);
    CHECK(parts.back() == 5 * (4 * group.rank() + 3));
    group.all_gather(parts, values);
    group.all_reduce<sl::Native>(values, values);
    CHECK(values.back() == 25 * 19);

    int heard = -1;
    MPI_Recv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&pending, MPI_STATUS_IGNORE);
    CHECK((heard + 1) % group.size() == group.rank());
    test::check_throws<sl::UsageError>([] { sl::adopt_mpi(MPI_COMM_WORLD); }, {"borrow_mpi"});
    test::check_throws<sl::UsageError>([] { sl::borrow_mpi(MPI_COMM_NULL); },
                                       {"intracommunicator"});
  });
}

TEST_CASE("a subgroup on one host shares memory, unless that is turned off") {
  for (bool const allowed : {true, false}) {
    sl::Group<> const world = sl::mpi_group({.shared_memory_subgroups = allowed});
    sl::Group<> const half = world.split(world.rank() % 2).value_or(world);
    CHECK((half.shares_memory()) == allowed);
  }
}

TEST_CASE("with check_calls, a mismatch shows both calls, and lasts") {
  sl::Group<> const world = sl::mpi_group({.check_calls = true});
  std::vector<float> values(world.rank() == 1 ? 5 : 4);
  test::check_throws<sl::MismatchError>([&] { world.all_reduce<sl::Native>(values, values); },
                                        {"all_reduce(4 x float32", "rank 1 called all_reduce(5"});
  test::check_throws<sl::MismatchError>([&] { world.barrier(); }, {"all_reduce(5"});
}

TEST_CASE("ranks that differ in a pipeline's run are refused before any message") {
  for (bool const has_backwards : {false, true}) {
    sl::Group<> const world = sl::mpi_group();
    test::Relay relay = test::relay_on(world, sl::gpipe({world.size(), world.size(), 2}));
    test::check_throws<sl::MismatchError>(
        [&] { relay.run(world.rank() == 0 ? 2 : 1, has_backwards, {}); },
        {"a run of 2 micro-batches"});
  }
}

TEST_CASE("a stalled rank makes the others name the call" * doctest::skip()) {
  sl::mpi_group().barrier();
  sl::Group<> const world = sl::mpi_group({.timeout = std::chrono::seconds{2}});
  if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::seconds{60});
  auto const values = sl::detail::local_buffer<float>(world, 6);
  test::check_throws<sl::TimeoutError>([&] { world.broadcast(values, 1); },
                                       {"waited 2 s in broadcast(6 x float32, root 1) over MPI"});
  test::check_throws<sl::TimeoutError>([&] { world.barrier(); }, {"broadcast"});
}
