#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/tensor/create.hpp>

#include <sys/prctl.h>

#include <fstream>

#include "support/checks.hpp"

namespace {

/// How far `work` raises this process's resident memory, at its peak.
std::uint64_t peak_growth(std::function<void()> const& work) {
  auto const peak = [] {
    return 1024 * sl::detail::read_number("/proc/self/status", "VmHWM:").value_or(0);
  };
  std::ofstream{"/proc/self/clear_refs"} << 5;  // the peak starts again from here
  std::uint64_t const before = peak();
  work();
  return std::max(peak(), before) - before;
}

}  // namespace

TEST_CASE("a save, a load and an export of 64 MiB keep to a budget of 1 MiB a rank" *
          doctest::skip(!std::filesystem::exists("/proc/self/clear_refs"))) {
  constexpr std::size_t budget = 1 << 20;
  test::ScratchFolder const scratch;
  auto const body = [&](sl::Group<>& world, sl::Index side) {
    auto rows = sl::full<int>(world, sl::ChunkSpec{0}, {side, side}, 7);
    auto columns = sl::full<int>(world, sl::ChunkSpec{1}, {side, side}, 0);
    std::filesystem::path const folder = scratch.path() / std::to_string(side);
    std::vector const peaks{
        peak_growth([&] { sl::save(world, folder / "rows", rows, {.staging_bytes = budget}); }),
        peak_growth([&] { sl::load(world, folder / "rows", columns, {.staging_bytes = budget}); }),
        peak_growth([&] {
          sl::save(world, folder / "whole", sl::FullView{columns}, {.staging_bytes = budget});
        }),
        peak_growth([&] { sl::export_weights(world, folder, rows, {.staging_bytes = budget}); })};
    CHECK(std::ranges::count(columns.local_shards()[0].view, 7) == side * side / 4);
    return peaks;
  };
  sl::launch(4, {.ranks_as = sl::RanksAs::processes}, [&](sl::Group<>& world) {
    test::reporting_failed_checks([&] {
      prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);  // one huge page would be two budgets
      body(world, 8);                         // the code becomes resident
      // The allocator and the kernel's counting add some pages. A rank's share is 16 budgets.
      for (std::uint64_t const peak : body(world, 4096)) CHECK(peak < 2 * budget);
      CHECK(peak_growth([&] { sl::full<int>(world, sl::ChunkSpec{}, {4096, 4096}, 1); }) >
            8 * budget);
    });
  });
}
