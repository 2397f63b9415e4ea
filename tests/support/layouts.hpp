#pragma once

#include <shardlib/tensor/create.hpp>

#include <numeric>
#include <vector>

#include "support/harness.hpp"
#include "support/random_shapes.hpp"

// Tensors whose every element is its own position, in layouts of every kind.

namespace test {

struct Position {
  SHARDLIB_HOST_DEVICE Index operator()(sl::RandomKey /*key*/, Index i) const { return i; }
};

/// A user's own spec. It deals blocks of rows to the ranks in turn.
struct BlockCyclic {
  Index rows;

  [[nodiscard]] std::vector<sl::Box> boxes(sl::Shape const& shape, int rank, int ranks) const {
    std::vector<sl::Box> own;
    for (Index row = rank * rows; row < shape[0]; row += ranks * rows) {
      own.push_back(sl::Box::whole(shape));
      own.back().offsets[0] = row;
      own.back().sizes[0] = std::min(rows, shape[0] - row);
    }
    return own;
  }
};

/// Any spec as one type, which spares the compiler.
struct AnySpec {
  std::vector<sl::ShardMetadata> shards;

  [[nodiscard]] std::vector<sl::Box> boxes(sl::Shape const& /*shape*/, int rank,
                                           int /*ranks*/) const {
    std::vector<sl::Box> own;
    for (auto const& shard : shards) {
      if (shard.placement.rank == rank) own.push_back(shard.box);
    }
    return own;
  }

  [[nodiscard]] bool is_primary(int rank) const {
    return std::ranges::none_of(shards,
                                [&](auto& s) { return s.placement.rank == rank && !s.primary; });
  }
};

inline AnySpec random_spec(RandomShapes& random, sl::Shape const& shape, int ranks) {
  auto const any = [&](auto const& spec) {
    return AnySpec{sl::detail::all_shards(spec, shape, ranks)};
  };
  auto const dim = [&] { return static_cast<int>(random.below(shape.ndim())); };
  auto const owner = [&] { return static_cast<int>(random.below(ranks)); };
  switch (shape.ndim() == 0 ? random.below(2) : random.below(7)) {
    case 0:
      return any(sl::ReplicatedSpec{});
    case 1:
      return any(sl::ChunkSpec{0, {owner(), owner(), owner()}});
    case 2:
      return any(sl::ChunkSpec{dim()});
    case 3:
      return any(BlockCyclic{1 + random.below(2)});
    case 4:
    case 5: {
      int const rows = ranks % 2 == 0 ? 2 : 1;
      std::optional<int> const outer = random.below(2) == 0 ? std::optional{dim()} : std::nullopt;
      return any(sl::MeshSpec{{rows, ranks / rows}, {outer, dim()}});
    }
    default: {
      std::vector<sl::ShardMetadata> shards{{sl::Box::whole(shape), owner()}};
      for (int cuts = 0; cuts < 5; ++cuts) {
        sl::Box& box = shards[random.below(std::ssize(shards))].box;
        sl::Box rest = box;
        int const across = dim();
        box.sizes[across] = random.below(box.sizes[across] + 1);
        rest.offsets[across] += box.sizes[across];
        rest.sizes[across] -= box.sizes[across];
        shards.push_back({rest, owner()});
      }
      return any(sl::EnumerableSpec{shards});
    }
  }
}

/// Calls `visit(position in the tensor, value)` for each element that this rank holds.
template <class Tensor, class Visit>
void for_each_value(Tensor const& tensor, Visit visit) {
  for (sl::Shard const& shard : tensor.shards()) {
    using Value = typename Tensor::Value;
    auto const values = std::make_unique<Value[]>(static_cast<std::size_t>(shard.part.size()));
    sl::detail::read_back(tensor.group(), values.get(), shard.data,
                          static_cast<std::size_t>(shard.part.size()) * sizeof(Value),
                          tensor.group().stream());
    tensor.group().synchronize(tensor.group().stream());
    for (Index i = 0; i < shard.part.size(); ++i)
      visit(shard.box.global_index(tensor.shape(), shard.part.begin + i), values[i]);
  }
}

template <class Tensor>
void check_holds_positions(Tensor const& tensor) {
  Index held = 0;
  Index wrong = 0;
  for_each_value(tensor, [&](Index position, auto value) {
    wrong += static_cast<Index>(value) != position;
    held += tensor.shards()[0].primary;
  });
  CHECK(wrong == 0);
  auto const all = tensor.group().host().all_gather("a test", held);
  CHECK(std::accumulate(all.begin(), all.end(), Index{0}) == tensor.shape().numel());
}

}  // namespace test
