#pragma once

#include <shardlib/optim/sgd.hpp>

#include <algorithm>
#include <vector>

#include "support/toy_engine.hpp"

namespace test {

/// A root and three units, each one tensor of 130 ones, under plain gradient descent at rate 1.
template <class Precision = Bf16>
struct Ones {
  using Param = typename Precision::Param;

  static sl::Model<> model() {
    sl::Model made;
    for (char const* name : {"top", "a", "b", "c"}) made.add(name, {130}, sl::init::Ones{});
    return made;
  }

  explicit Ones(Group const& group, sl::ShardingOptions const& options = {},
                sl::Model<> const& tensors = model())
      : world{group},
        stream{group.stream()},
        fsdp{group, tensors, sl::wrap::ByName{{"a", "b", "c"}}, options},
        sgd{fsdp, {.lr = 1}} {}

  void give(float gradient, sl::Unit unit = {}) {
    fsdp.backward(unit, stream, [&](auto /*parameters*/, auto gradients) {
      upload(world, gradients[{unit.index}].data(), std::vector(130, static_cast<Param>(gradient)));
    });
  }

  void give(float gradient, sl::MicroBatch const& batch) {
    fsdp.begin_backward_pass(batch, stream);
    give(gradient);
  }

  sl::StepReport step() { return sl::step(sgd, sl::NoClip{}, stream).read(); }

  /// The value of all of a tensor's weights, as the engine sees them.
  float weight(sl::TensorId tensor = {0}) {
    std::vector<Param> seen;
    fsdp.forward(fsdp.unit_of(tensor), stream,
                 [&](auto parameters) { seen = download(world, parameters[tensor]); });
    CHECK(std::ranges::count(seen, float{seen.front()}) == std::ssize(seen));
    return seen.front();
  }

  Group world;
  Stream stream;
  sl::FullySharded<Precision, Place> fsdp;
  sl::Sgd<Place> sgd;
};

/// Rank 0's first element of one of a source's tensors, on every rank.
template <class T, class Source>
T first_of(Source& source, std::string const& name) {
  Group const& world = source.group();
  source.begin_access(world.stream());
  std::vector<T> own;
  for (sl::Shard const& shard : source.shards()) {
    if (shard.tensor->name != name || shard.part.empty()) continue;
    own = download(world, static_cast<T const*>(shard.data), 1);
  }
  return world.host().all_gather_lists("a test", own).front().at(0);
}

}  // namespace test
