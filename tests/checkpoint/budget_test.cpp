#include <shardlib/checkpoint/disk/file_reader.hpp>
#include <shardlib/checkpoint/export.hpp>
#include <shardlib/checkpoint/load.hpp>
#include <shardlib/checkpoint/save.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/tensor/create.hpp>

#include <sys/prctl.h>

#include <fstream>

#include "checkpoint/strided_file.hpp"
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

struct Traffic {
  std::uint64_t bytes;
  std::uint64_t calls;
};

/// What this process reads during `work`, by the kernel's count. Looking adds a few short reads.
Traffic traffic_of(std::function<void()> const& work) {
  auto const now = [] {
    return Traffic{sl::detail::read_number("/proc/self/io", "rchar:").value_or(0),
                   sl::detail::read_number("/proc/self/io", "syscr:").value_or(0)};
  };
  Traffic const before = now();
  work();
  Traffic const after = now();
  return {after.bytes - before.bytes, after.calls - before.calls};
}

bool counts_reads() {
  return traffic_of([] {}).calls > 0;
}

void check_traffic(Traffic const& traffic, std::uint64_t bytes, std::uint64_t most_calls) {
  Traffic const looking = traffic_of([] {});
  CHECK(traffic.bytes >= bytes);
  CHECK(traffic.bytes <= bytes + looking.bytes + 64);
  CHECK(traffic.calls <= most_calls + looking.calls);
}

/// What reading some boxes of a float32 tensor takes, from a plain file and from a checkpoint.
std::array<Traffic, 2> traffic_for(sl::Shape const& shape, std::vector<sl::Box> const& boxes,
                                   bool transposes = false) {
  test::ScratchFolder const scratch;
  sl::launch(1, [&](sl::Group<>& world) {
    auto tensor = sl::zeros<float>(world, sl::ChunkSpec{}, shape, {.name = "t"});
    sl::export_weights(world, scratch.path() / "plain", tensor);
    sl::save(world, scratch.path() / "checked", tensor);
  });
  std::vector<float> values(static_cast<std::size_t>(shape.numel()));
  std::vector<sl::Piece> pieces;
  float* next = values.data();
  for (sl::Box const& box : boxes) {
    pieces.push_back({box, std::exchange(next, next + box.numel()), sl::DType::float32});
    if (transposes) pieces.back().strides = {1, box.sizes[0]};
  }
  auto const read = [&](char const* name) {
    sl::TensorFiles const files{scratch.path() / name};
    files.verify_headers();
    sl::detail::FileReader reader{sl::detail::tensor_index_of(files)};
    return traffic_of([&] { reader.read(files.at("t"), pieces); });
  };
  return {read("plain"), read("checked")};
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

TEST_CASE("a rank reads little more than it needs, in few calls" * doctest::skip(!counts_reads())) {
  constexpr std::uint64_t chunk = 256 << 10;
  SUBCASE("a transposed matrix") {
    for (Traffic const& traffic : traffic_for({768, 768}, {sl::Box::whole({768, 768})}, true))
      check_traffic(traffic, 768 * 768 * 4, 9);
  }
  SUBCASE("a row shard") {
    auto const [plain, checked] = traffic_for({768, 768}, {{{192, 0}, {192, 768}}});
    check_traffic(plain, 192 * 768 * 4, 1);
    check_traffic(checked, 3 * chunk, 3);
  }
  SUBCASE("a column shard of long rows skips the other columns") {
    auto const [plain, checked] = traffic_for({8, 1 << 17}, {{{0, 1 << 15}, {8, 1 << 15}}});
    check_traffic(plain, 8 * (4 << 15), 8);
    check_traffic(checked, 8 * chunk, 8);
  }
  SUBCASE("a column shard of short rows takes no call for each") {
    auto const [plain, checked] = traffic_for({768, 768}, {{{0, 384}, {768, 384}}});
    check_traffic(plain, 768 * 768 * 4 - 16 * 384 * 4, 16);
    check_traffic(checked, 9 * chunk, 9);
  }
  SUBCASE("held tensors that are stacked along the last dimension share each read") {
    std::vector<sl::Box> boxes;
    for (sl::Index i = 0; i < 32; ++i) boxes.push_back({{0, 0, i}, {64, 128, 1}});
    for (Traffic const& traffic : traffic_for({64, 128, 32}, boxes))
      check_traffic(traffic, 4 * chunk, 4);
  }
  SUBCASE("slices of held tensors that are stacked along the first are read alone") {
    std::vector<sl::Box> boxes;
    for (sl::Index i = 0; i < 12; ++i) boxes.push_back({{i, 32, 0}, {1, 32, 128}});
    auto const [plain, checked] = traffic_for({12, 256, 128}, boxes);
    check_traffic(plain, 12 * 32 * 128 * 4, 12);
    check_traffic(checked, 6 * chunk, 6);
  }
}

TEST_CASE("a stored view costs what it shows, and not its storage" *
          doctest::skip(!counts_reads())) {
  test::ScratchFolder const scratch;
  auto const traffic_under = [&](sl::Shape const& sizes, sl::Shape const& strides) {
    sl::Box const whole = sl::Box::whole(sizes);
    test::StridedFile file{scratch.path() / "storage", whole, strides};
    std::vector<std::int32_t> values(static_cast<std::size_t>(whole.numel()));
    Traffic const traffic =
        traffic_of([&] { file.read({{whole, values.data(), sl::DType::int32}}, 1 << 17, 1); });
    CHECK(values == file.expected(whole));
    return traffic;
  };
  check_traffic(traffic_under({20, 4}, {100'000, 1}), 20 * 4 * 4, 20);  // a narrow slice
  check_traffic(traffic_under({768, 768}, {1, 768}), 768 * 768 * 4, 8);
  check_traffic(traffic_under({500, 300}, {0, 1}), 300 * 4, 1);  // expanded
  check_traffic(traffic_under({500, 300}, {1, 1}), 799 * 4, 1);  // sliding windows
}
