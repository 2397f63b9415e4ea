#pragma once

#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "support/harness.hpp"

// The smallest engine that shows a stale, early or missing transfer: each gradient depends on the
// weight that forward saw, the weight that backward sees, and the micro-batch.

namespace test {

using Bf16 = sl::MixedPrecision<sl::bf16, float>;
using ExactBf16 = sl::MixedPrecision<sl::bf16, float, sl::Ordered>;
using ExactFp32 = sl::MixedPrecision<float, float, sl::Ordered>;

inline sl::Model<> toy_model(int blocks = 4, int extra_tensors = 0) {
  sl::init::Normal const normal{0, 0.5};
  sl::Model model;
  model.tie("head", model.add("embedding", {67, 5}, normal));
  model.add("scalar", {}, sl::init::Full{0.25});
  model.add("empty", {0, 8}, normal);
  for (int block = 0; block < blocks; ++block) {
    std::string const prefix = "h." + std::to_string(block);
    model.mark(prefix, "Block");
    model.add(prefix + ".bias", {6}, sl::init::Uniform{-1, 1});
    model.add(prefix + ".row", {1, 17}, normal);
    model.add(prefix + ".weight", {31 + 7 * block, 9}, normal);
    for (int i = 0; i < extra_tensors; ++i)
      model.add(prefix + ".x" + std::to_string(i), {3}, normal);
  }
  return model;
}

/// Where each tensor starts if all are laid end to end, and then their total.
inline std::vector<Index> starts_of(sl::ModelInfo const& model) {
  std::vector<Index> starts{0};
  for (auto const& tensor : model.tensors()) starts.push_back(starts.back() + tensor.shape.numel());
  return starts;
}

inline float toy_weight(int micro_batch) { return static_cast<float>(1 + micro_batch % 3 * 4); }

SHARDLIB_HOST_DEVICE inline float toy_data(Index micro_batch, Index element) {
  return static_cast<float>((element * 13 + micro_batch * 29) % 101 - 50) / 64;
}

template <class Param>
struct ToyForward {
  Param const* weights;
  float* saved;
  SHARDLIB_HOST_DEVICE void operator()(Index i) const { saved[i] = weights[i]; }
};

template <class Param>
struct ToyBackward {
  Param const* weights;
  float const* saved;
  Param* gradient;
  Index micro_batch;
  Index start;

  SHARDLIB_HOST_DEVICE void operator()(Index i) const {
    float const weight = weights[i];
    float const so_far = gradient[i];
    gradient[i] =
        static_cast<Param>(so_far + ((saved[i] + weight) / 4 + toy_data(micro_batch, start + i)));
  }
};

template <class Precision, class StatePlace = Place>
class ToyEngine {
 public:
  using Param = typename Precision::Param;
  using Sharded = sl::FullySharded<Precision, Place, StatePlace>;

  ToyEngine(Group const& group, sl::ShardingOptions const& options,
            sl::Model<> const& shapes = toy_model())
      : world{group},
        starts{starts_of(shapes)},
        model{shapes},
        saved{upload(group, std::vector<float>(static_cast<std::size_t>(starts.back())))},
        fsdp{group, model, sl::wrap::ByKind{"Block"}, options},
        adamw{
            fsdp,
            {.lr = 0.01, .weight_decay = 0.1, .groups = {{sl::fewer_dimensions_than(2), {}, 0.0}}},
            sl::WarmupCosine{2, 6, 0.001}} {}

  void forward(Stream stream) {
    for (std::size_t unit = 0; unit < fsdp.unit_count(); ++unit) {
      fsdp.forward({unit}, stream, [&](auto parameters) {
        for (auto const& entry : parameters.layout().entries()) {
          sl::for_each(stream, entry.range.size(),
                       ToyForward<Param>{parameters[entry.id].data(),
                                         saved.data() + starts[entry.id.index]});
        }
        during_compute();
      });
    }
  }

  /// The root is used twice, as a tied embedding is. The loss is the first weight that forward saw.
  void backward(int micro_batch, Stream stream) {
    auto const add = [&](auto parameters, auto gradients) {
      for (auto const& entry : parameters.layout().entries()) {
        Index const start = starts[entry.id.index];
        sl::for_each(stream, entry.range.size(),
                     ToyBackward<Param>{parameters[entry.id].data(), saved.data() + start,
                                        gradients[entry.id].data(), micro_batch, start});
      }
      during_compute();
    };
    fsdp.begin_backward_pass({.weight = toy_weight(micro_batch), .loss = saved.data()}, stream);
    fsdp.backward(fsdp.root(), stream, [&](auto parameters, auto gradients) {
      add(parameters, gradients);
      for (std::size_t unit = fsdp.unit_count() - 1; unit > 0; --unit)
        fsdp.backward({unit}, stream, add);
      add(parameters, gradients);
    });
  }

  /// Micro-batch m runs on rank m mod W.
  auto step(int micro_batches, Stream stream) {
    for (int first = 0; first < micro_batches; first += world.size()) {
      if (int const own = first + world.rank(); own < micro_batches) {
        forward(stream);
        backward(own, stream);
      } else {
        fsdp.idle(sl::Pass::forward, stream);
        fsdp.idle(sl::Pass::backward, stream);
      }
    }
    return sl::step(adamw, sl::Clip<sl::L2>{toy_max_norm}, stream);
  }

  /// Calls `visit(position among all elements, master weight)` for what this rank holds.
  template <class Visit>
  void for_each_weight(Visit visit) {
    fsdp.begin_access(world.stream());
    for (sl::Shard const& shard : fsdp.shards()) {
      Index const start = starts[model.find(shard.tensor->name).value_or(sl::TensorId{}).index];
      auto const values = download(world, static_cast<float const*>(shard.data), shard.part.size());
      for (Index i = 0; i < shard.part.size(); ++i) visit(start + shard.part.begin + i, values[i]);
    }
  }

  static constexpr double toy_max_norm = 3;

  Group world;
  std::vector<Index> starts;
  sl::Model<> model;
  sl::Buffer<float, Place> saved;
  Sharded fsdp;
  sl::AdamW<Place, sl::WarmupCosine> adamw;
  std::function<void()> during_compute = [] {};
};

}  // namespace test
