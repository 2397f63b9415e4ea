#pragma once

// This alone, because it must offer all that needs no CUDA, NCCL or MPI.
#include <shardlib/shardlib.hpp>

#include <doctest/doctest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "support/checks.hpp"

namespace pin {

namespace fs = std::filesystem;

using World = sl::Group<>;
using Floats = std::vector<float>;
using Indices = std::vector<sl::Index>;
using Names = std::vector<std::string>;

inline void on_ranks(int ranks, std::function<void(World&)> const& body) {
  sl::launch(ranks, body);
}

inline doctest::Approx about(double value) { return doctest::Approx{value}.epsilon(1e-5); }

/// Element i is `first` + i * `step`.
struct Ramp {
  float first = 0;
  float step = 1;
  SHARDLIB_HOST_DEVICE float operator()(sl::RandomKey /*key*/, sl::Index i) const {
    return first + step * static_cast<float>(i);
  }
};

using Model = sl::Model<Ramp>;

/// Collective.
inline Floats whole(World const& world, sl::State const& state, std::string const& name) {
  sl::StateDict const dict = sl::state_dict(world, sl::FullView{state});
  auto const view = dict.tensors.at(name).view<float>();
  return {view.begin(), view.end()};
}

/// One backward pass over a model of one unit, in which every element has this gradient.
inline void give_gradient(sl::ShardedModel<float>& model, float gradient) {
  model.backward(model.root(), {}, [&](auto /*weights*/, auto gradients) {
    for (float& each : gradients.flat()) each = gradient;
  });
}

/// For two ranks. Every weight is 1 in "users", and 2 in "items", which rank 1 holds.
inline sl::ShardedTables<> ones_and_twos(World const& world) {
  sl::Tables const tables{{.name = "users", .rows = 6, .width = 4, .init = sl::init::Uniform{1, 1}},
                          {.name = "items", .rows = 3, .width = 2, .init = sl::init::Normal{2, 0}}};
  sl::EmbeddingPlan const plan{.ranks = 2,
                               .tables = {{"users", sl::TableSharding::row_wise},
                                          {"items", sl::TableSharding::table_wise, {1}}}};
  return sl::maybe_shard(world, tables, {.plan = plan});
}

}  // namespace pin
