#include <shardlib/comm/mpi.hpp>

#include "support/harness.hpp"

// The program runs under mpirun, and each test takes the first of its ranks.

namespace test {
namespace {

void run(int ranks, sl::MpiOptions options, std::function<void(Group&)> const& body) {
  CAPTURE(ranks);
  options.timeout = std::chrono::seconds{60};
  Group const world = sl::mpi_group(options);
  CHECK(world.size() >= ranks);
  MPI_Comm first = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world.rank() < ranks ? 0 : MPI_UNDEFINED, 0, &first);
  if (first != MPI_COMM_NULL) {
    Group part = sl::adopt_mpi(first, options);
    body(part);
  }
  world.barrier();
}

}  // namespace

bool is_inside_backend() { return false; }

std::vector<int> rank_counts() { return {1, 2, 3, 5}; }

void once_on_ranks(int ranks, std::function<void(Group&)> const& body) { run(ranks, {}, body); }

void on_ranks(int ranks, std::function<void(Group&)> const& body) {
  once_on_ranks(ranks, body);
  run(ranks,
      {.check_calls = true,
       .shared_memory_subgroups = false,
       .chunk_bytes = 100'000,
       .max_message_bytes = 7001},
      body);
}

}  // namespace test
