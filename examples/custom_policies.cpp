// A sharding spec and an init op of your own.

#include <shardlib/comm/launch.hpp>
#include <shardlib/tensor/create.hpp>
#include <shardlib/tensor/reshard.hpp>

#include <algorithm>
#include <iostream>
#include <vector>

struct BlockCyclic {
  sl::Index rows;

  [[nodiscard]] std::vector<sl::Box> boxes(sl::Shape const& shape, int rank, int ranks) const {
    std::vector<sl::Box> own;
    for (sl::Index row = rank * rows; row < shape[0]; row += ranks * rows) {
      own.push_back({{row, 0}, {std::min(rows, shape[0] - row), shape[1]}});
    }
    return own;
  }
};

/// It sees an element's position in the whole tensor, so the sharding never changes the values.
struct NoisyIdentity {
  sl::Index columns;

  SHARDLIB_HOST_DEVICE float operator()(sl::RandomKey key, sl::Index i) const {
    return (i / columns == i % columns ? 1.0F : 0.0F) + 1e-4F * key.normal(i);
  }
};

int main() {
  std::vector<float> whole(7 * 7);
  sl::launch(3, [&](sl::Group<>& world) {
    auto const matrix = sl::create<float>(world, BlockCyclic{2}, {7, 7}, NoisyIdentity{7});
    if (world.rank() == 0) std::cout << matrix;
    sl::gather(matrix, world.rank() == 0 ? whole : std::span<float>{});
  });
  float trace = 0;
  for (std::size_t i = 0; i < whole.size(); i += 8) trace += whole[i];
  std::cout.precision(2);
  std::cout << "the trace is " << trace << '\n';
}
