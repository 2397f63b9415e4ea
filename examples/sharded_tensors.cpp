// A sharded tensor, resharded from rows to a grid and gathered.

#include <shardlib/comm/launch.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/reshard.hpp>

#include <algorithm>
#include <iostream>
#include <vector>

int main() {
  std::vector<float> whole(200);
  sl::launch(4, [&](sl::Group<>& world) {
    auto rows = sl::zeros<float>(world, sl::ChunkSpec{.dim = 0}, {10, 20}, {.name = "t"});
    for (auto const& shard : rows.local_shards()) {  // 3, 3, 3 and 1 rows
      std::ranges::fill(shard.view, static_cast<float>(shard.box.offsets[0]));
    }
    auto const grid = sl::reshard(rows, sl::MeshSpec{.mesh = {2, 2}, .dims = {0, 1}});
    if (world.rank() == 0) std::cout << grid;

    sl::gather(grid, world.rank() == 0 ? whole : std::span<float>{});
  });
  std::cout << "row 4 holds " << whole[4 * 20] << ", and row 9 holds " << whole.back() << '\n';
}
