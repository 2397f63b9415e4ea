// MPI's own collectives in fp32, as the peer of collectives.cpp. Start it with mpirun.

#include <mpi.h>

#include <cstdlib>
#include <cstring>

#include "sweep.hpp"

namespace {

struct Mpi final : bench::Library {
  [[nodiscard]] int rank() const override { return ask(MPI_Comm_rank); }
  [[nodiscard]] int size() const override { return ask(MPI_Comm_size); }
  std::shared_ptr<void> allocate(std::size_t bytes) override {
    return {std::malloc(bytes), std::free};
  }
  void copy(void* to, void const* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void barrier() override { MPI_Barrier(MPI_COMM_WORLD); }

  double largest(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

  void run(bench::Case const& call, void* in, void* out) override {
    if (call.dtype != sl::DType::float32)
      throw sl::UsageError("MPI has no ", call.dtype, ". Use float32.");
    auto const count = static_cast<int>(call.out_count);
    int const run = count / size();
    if (call.operation == bench::Operation::all_gather) {
      MPI_Allgather(in, run, MPI_FLOAT, out, run, MPI_FLOAT, MPI_COMM_WORLD);
    } else if (call.operation == bench::Operation::reduce_scatter) {
      MPI_Reduce_scatter_block(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    } else if (call.operation == bench::Operation::all_reduce) {
      MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    } else {
      MPI_Alltoall(in, run, MPI_FLOAT, out, run, MPI_FLOAT, MPI_COMM_WORLD);
    }
  }

  static int ask(int (*question)(MPI_Comm, int*)) {
    int answer = 0;
    question(MPI_COMM_WORLD, &answer);
    return answer;
  }
};

}  // namespace

int main(int argc, char** argv) {
  return bench::run_sweep(argc, argv, [](bench::SweepFlags const& flags) {
    MPI_Init(nullptr, nullptr);
    Mpi library;
    bench::sweep(library, flags);
    MPI_Finalize();
  });
}
