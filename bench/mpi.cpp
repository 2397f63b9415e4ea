// The peer of collectives.cpp. Run it with `mpirun -np 2`.

#include <mpi.h>

#include <vector>

#include "collective_cases.hpp"

namespace {

using bench::Floats;

struct Mpi {
  static auto allocate(std::size_t count) { return std::vector<float>(count); }
  static int count(Floats data) { return static_cast<int>(data.size()); }

  static void all_gather(Floats in, Floats out) {
    MPI_Allgather(in.data(), count(in), MPI_FLOAT, out.data(), count(in), MPI_FLOAT,
                  MPI_COMM_WORLD);
  }
  static void reduce_scatter(Floats in, Floats out) {
    MPI_Reduce_scatter_block(in.data(), out.data(), count(out), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  static void all_reduce(Floats in, Floats out) {
    MPI_Allreduce(in.data(), out.data(), count(in), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  static void all_to_all(Floats in, Floats out) {
    MPI_Alltoall(in.data(), count(in) / 2, MPI_FLOAT, out.data(), count(in) / 2, MPI_FLOAT,
                 MPI_COMM_WORLD);
  }
};

double largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  benchmark::Initialize(&argc, argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  bench::Ranks const ranks{rank == 0, [] { MPI_Barrier(MPI_COMM_WORLD); }, largest};
  bench::add_collectives("open_mpi", ranks, Mpi{});
  bench::run_all(ranks);
  MPI_Finalize();
}
