#pragma once

#include <shardlib/comm/mesh.hpp>
#include <shardlib/fsdp/unit_view.hpp>

#include "llama/engine/tensor_line.hpp"
#include "lm/engine/pointwise.hpp"

namespace lm::llama {

template <class T>
using Weights = sl::UnitView<T const>;
template <class T>
using Gradients = sl::UnitView<T>;

/// What both passes know of a micro-batch, beside its tokens.
struct MicroBatch {
  Index samples = 0;
  Index positions = 0;
  Dropouts dropout{};
};

/// What all parts of the engine share. It refers to itself, so it stays where it was made.
template <class Device, class T>
struct Context {
  /// Collective.
  Context(sl::Mesh<typename Device::Place> const& mesh, Device& rank_device, Config const& model,
          Arena& arena, PassShape const& shape)
      : device{rank_device},
        config{model},
        memory{arena, model, shape},
        line{mesh.along(tensor_axis), model, memory.sizes, shape, rank_device.stream()} {}

  Context(Context const&) = delete;
  Context& operator=(Context const&) = delete;

  [[nodiscard]] int grains() const { return static_cast<int>(memory.sizes.grains.size()); }
  [[nodiscard]] Grain const& grain(int k) const { return memory.sizes.grains[k]; }
  [[nodiscard]] float epsilon() const { return static_cast<float>(config.norm_epsilon); }

  Device& device;
  Config config;
  Activations<T> memory;
  TensorLine<typename Device::Place> line;
  /// The one whose pass is under way.
  MicroBatch batch;
};

}  // namespace lm::llama
