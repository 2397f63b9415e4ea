#include <shardlib/comm/launch.hpp>

#include "device/mixed.hpp"
#include "support/checks.hpp"

// One program of a g++ file and an nvcc file, on NVIDIA's own libraries.

TEST_CASE("g++ and nvcc files share a group, and agree") {
  std::vector const expected(1001, 0.375F);
  sl::launch(1, [&](sl::Group<>& world) {
    CHECK(test::after_one_step(world) == expected);
    CHECK(test::nvcc_after_one_step(world) == expected);
  });
  try {
    test::nvcc_check_step_on_gpu(expected);
  } catch (sl::DeviceError const& error) {
    test::check_message(error.what(), {"there is no CUDA device", "use the Cpu placement"});
  }
}
