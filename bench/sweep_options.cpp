// The sweep's command line. It is a file of its own so that CLI11 is compiled once, and not by
// nvcc.

#include "../examples/common/flags.hpp"
#include "sweep.hpp"

namespace bench {

std::optional<SweepFlags> read_sweep_flags(int argc, char const* const* argv) {
  using Names = std::vector<std::string>;
  Names const transports{"shm", "copy", "mpi", "nccl"};  // in the order of `Transport`
  SweepFlags chosen;
  std::string transport = transports.front();
  int iterations = 0;

  examples::Flags flags{"Times and checks collectives. Lists have commas."};
  flags.begin_group("Cases");
  flags.sizes("--sizes", chosen.sizes, std::size_t{1} << 36, "Of the larger buffer")
      ->default_str("4K,1M,64M");
  flags.choices("--dtypes", chosen.dtypes, {"float32", "bfloat16", "float16"}, "Of the elements")
      ->default_str("float32");
  flags.choices("--operations", chosen.operations,
                Names(operation_names.begin(), operation_names.end()), "By default all");
  flags
      .number("--iterations", iterations, 1, 1 << 24,
              "Timed calls of each case; by default fewer for larger sizes")
      ->default_str("");
  flags.begin_group("Ranks");
  flags.number("--ranks", chosen.ranks, 1, 128,
               "Processes to start; over mpi, the launcher decides");
  flags.choice("--transport", transport, transports, "Where copy is shm with no reading in place");
  flags.flag("--adopted", "Use ordinary memory, and not the group's");
  if (!flags.read(argc, argv)) return std::nullopt;

  chosen.transport =
      static_cast<Transport>(std::ranges::find(transports, transport) - transports.begin());
  chosen.is_adopted = flags.given("--adopted");
  if (flags.given("--iterations")) chosen.iterations = iterations;
  return chosen;
}

}  // namespace bench
