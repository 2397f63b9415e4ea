#include <shardlib/device/buffer.hpp>
#include <shardlib/device/cpu.hpp>

#include <cstring>
#include <fstream>
#include <vector>

#include "support/checks.hpp"

TEST_CASE("a buffer that cannot fit is refused before it is touched") {
  test::check_throws<sl::OutOfMemoryError>([] { sl::Buffer<float>{sl::Index{1} << 48, {}}; },
                                           {"1125899906842624 bytes (1.0 PiB)", "are free"});
  test::check_throws<sl::ShapeError>([] { sl::Buffer<double>{sl::Index{1} << 62, {}}; },
                                     {"overflows"});
}

TEST_CASE("a container's room is the least under any limit above it, with cached files as room") {
  test::ScratchFolder const root;
  std::filesystem::create_directories(root.path() / "pod/job");
  auto const write = [&](char const* file, char const* text) {
    std::ofstream{root.path() / file} << text;
  };
  write("pod/job/memory.max", "max\n");
  write("pod/job/memory.current", "100\n");
  write("pod/memory.max", "1000\n");
  write("pod/memory.current", "900\n");
  write("pod/memory.stat", "anon 400\nfile 500\nshmem 200\ninactive_file 250\n");
  auto const room = [&](char const* group) {
    return sl::detail::cgroup_room(root.path(), group, "memory.max", "memory.current", "");
  };
  CHECK(room("/pod/job") == 400);
  CHECK(room("/") == sl::detail::unlimited);
}

TEST_CASE("a copy around the cache writes its own bytes and no others, at any alignment") {
  constexpr std::size_t large = sl::detail::uncached_copy_bytes;
  std::vector<unsigned char> source(large + 64);
  for (std::size_t i = 0; i < source.size(); ++i)
    source[i] = static_cast<unsigned char>(1 + i % 251);
  auto const check = [&](std::size_t to, std::size_t from, std::size_t bytes) {
    std::vector<unsigned char> copied(source.size());
    std::vector<unsigned char> expected(source.size());
    sl::detail::copy_host_bytes(&copied[to], &source[from], bytes);
    std::memcpy(&expected[to], &source[from], bytes);
    CHECK(std::memcmp(copied.data(), expected.data(), copied.size()) == 0);
  };
  check(0, 0, large);
  check(1, 7, large + 29);
  check(15, 0, large + 1);
  check(3, 5, large - 1);
}
