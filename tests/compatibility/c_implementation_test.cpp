#include <shardlib/interop/c_implementation.hpp>

#include "common.hpp"

namespace pin {
namespace {

TEST_CASE("a group of C++ in C") {
  on_ranks(2, [](World& world) {
    shardlib_group const handle = sl::to_c(world);
    int rank = -1;
    CHECK(shardlib_group_rank(handle, &rank) == SHARDLIB_OK);
    CHECK(rank == world.rank());
    CHECK(shardlib_group_destroy(handle) == SHARDLIB_OK);
  });
}

}  // namespace
}  // namespace pin
