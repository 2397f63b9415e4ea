#pragma once

#include <shardlib/core/dtype.hpp>
#include <shardlib/core/pack.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../examples/common/exit_status.hpp"

// Times and checks the collectives of any library, and prints bandwidths as nccl-tests does.

namespace bench {

enum class Operation { all_gather, reduce_scatter, all_reduce, all_to_all };
inline constexpr std::array operation_names{"all_gather", "reduce_scatter", "all_reduce",
                                            "all_to_all"};

enum class Transport { shm, copy, mpi, nccl };

struct SweepFlags {
  std::vector<std::size_t> sizes{4 << 10, 1 << 20, 64 << 20};
  std::vector<sl::DType> dtypes{sl::DType::float32};
  std::vector<Operation> operations{Operation::all_gather, Operation::reduce_scatter,
                                    Operation::all_reduce, Operation::all_to_all};
  int ranks = 2;
  Transport transport = Transport::shm;
  bool is_adopted = false;
  std::optional<int> iterations;

  [[nodiscard]] int iterations_for(std::size_t bytes) const {
    return iterations.value_or(bytes > (1U << 20) ? 15 : bytes > (4U << 10) ? 501 : 20'001);
  }
};

/// Returns nothing if it has printed the help.
std::optional<SweepFlags> read_sweep_flags(int argc, char const* const* argv);

/// One collective. The counts are of elements.
struct Case {
  Operation operation;
  sl::DType dtype;
  std::size_t in_count;
  std::size_t out_count;
};

/// One rank of what is measured.
class Library {
 public:
  virtual ~Library() = default;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  /// Copies between that memory and the host's. Like `run`, it returns when it has ended.
  virtual void copy(void* to, void const* from, std::size_t bytes) = 0;
  virtual void run(Case const& call, void* in, void* out) = 0;
  virtual void barrier() = 0;
  virtual double largest(double value) = 0;
};

/// Small whole numbers, whose sums are exact in every dtype on up to 128 ranks.
inline float input_of(std::size_t rank, std::size_t i) {
  return static_cast<float>((i % 251 * (rank + 1) / 2 + rank) % 3);
}

inline float expected(Case const& call, std::size_t rank, std::size_t ranks, std::size_t i) {
  std::size_t const run = call.out_count / ranks;
  if (call.operation == Operation::all_gather) return input_of(i / run, i % run);
  if (call.operation == Operation::all_to_all) return input_of(i / run, rank * run + i % run);
  std::size_t const first = call.operation == Operation::reduce_scatter ? rank * call.out_count : 0;
  float sum = 0;
  for (std::size_t from = 0; from < ranks; ++from) sum += input_of(from, first + i);
  return sum;
}

struct Result {
  /// The slowest rank's median, each call timed from a barrier.
  double microseconds;
  /// The count of wrong elements on the rank that has most.
  double wrong_elements;
};

inline Result measure(Library& library, Case const& call, int iterations) {
  using Number = sl::detail::ScalarPack;
  auto const rank = static_cast<std::size_t>(library.rank());
  std::size_t const width = size_of(call.dtype);
  std::vector<std::byte> host(std::max(call.in_count, call.out_count) * width);
  sl::detail::FloatArray const values{host.data(), call.dtype};
  auto const in = library.allocate(call.in_count * width);
  auto const out = library.allocate(call.out_count * width);
  std::ranges::fill(host, std::byte{0x55});
  library.copy(out.get(), host.data(), call.out_count * width);
  for (std::size_t i = 0; i < call.in_count; ++i)
    Number{input_of(rank, i)}.store(values, sl::Index(i));
  library.copy(in.get(), host.data(), call.in_count * width);

  std::vector<double> times;
  for (int i = -1 - iterations / 10; i < iterations; ++i) {
    library.barrier();
    auto const start = std::chrono::steady_clock::now();
    library.run(call, in.get(), out.get());
    std::chrono::duration<double, std::micro> const took = std::chrono::steady_clock::now() - start;
    if (i >= 0) times.push_back(took.count());
  }
  std::ranges::sort(times);

  library.copy(host.data(), out.get(), call.out_count * width);
  double wrong = 0;
  for (std::size_t i = 0; i < call.out_count; ++i) {
    wrong +=
        Number::load(values, sl::Index(i)).sum() != expected(call, rank, library.size(), i) ? 1 : 0;
  }
  return {library.largest(times[times.size() / 2]), library.largest(wrong)};
}

/// `bytes` is the size of the larger buffer. It is rounded down to a whole run for each rank.
inline Case case_of(Operation operation, sl::DType dtype, std::size_t bytes, std::size_t ranks) {
  std::size_t const run = std::max<std::size_t>(bytes / size_of(dtype) / ranks, 1);
  return {operation, dtype, operation == Operation::all_gather ? run : run * ranks,
          operation == Operation::reduce_scatter ? run : run * ranks};
}

/// Collective.
/// @throws sl::NumericError at the end, if any result was wrong.
inline void sweep(Library& library, SweepFlags const& flags) {
  double const ranks = library.size();
  bool const prints = library.rank() == 0;
  if (prints) {
    std::printf("# %d ranks\n# %-14s %9s %12s %12s %12s %12s %7s\n", library.size(), "operation",
                "dtype", "bytes", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong");
  }
  bool all_right = true;
  for (Operation const operation : flags.operations) {
    // Scaled so that it can be held against a link's bandwidth, whatever the number of ranks.
    double const bus_factor = (operation == Operation::all_reduce ? 2 : 1) * (ranks - 1) / ranks;
    for (sl::DType const dtype : flags.dtypes) {
      for (std::size_t const asked : flags.sizes) {
        Case const call = case_of(operation, dtype, asked, library.size());
        std::size_t const bytes = std::max(call.in_count, call.out_count) * size_of(dtype);
        Result const result = measure(library, call, flags.iterations_for(bytes));
        double const bandwidth = static_cast<double>(bytes) / result.microseconds / 1e3;
        all_right = all_right && result.wrong_elements == 0;
        if (!prints) continue;
        std::printf("  %-14s %9s %12zu %12.2f %12.2f %12.2f %7.0f\n",
                    operation_names.at(std::size_t(operation)),
                    std::string{to_string(dtype)}.c_str(), bytes, result.microseconds, bandwidth,
                    bandwidth * bus_factor, result.wrong_elements);
        std::fflush(stdout);
      }
    }
  }
  examples::require_output_written();
  if (!all_right) throw sl::NumericError("a collective gave a wrong result. See the last column.");
}

/// A `main` that calls `start(SweepFlags const&)`, and reports any failure.
template <class Start>
int run_sweep(int argc, char** argv, Start start) try {
  if (auto const flags = read_sweep_flags(argc, argv)) start(*flags);
  return 0;
} catch (sl::Error const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

}  // namespace bench
