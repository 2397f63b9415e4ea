// An optimizer rule and a clipper of your own, alone and in the trainer.

#include <shardlib/checkpoint/entries.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/train/trainer.hpp>

#include <cstdio>
#include <optional>
#include <vector>

#include "lion.hpp"

/// Lets no norm be more than twice the running mean of the earlier ones.
struct SpikeClipper {
  double mean = 0;

  void operator()(sl::Gradients<>& gradients) {
    std::optional<double> const norm = gradients.norm();
    if (!norm) return;  // The step is skipped.
    double const allowed = mean > 0 && *norm > 2 * mean ? 2 * mean : *norm;
    if (allowed < *norm) gradients.scale(allowed / *norm);
    mean = mean > 0 ? 0.9 * mean + 0.1 * allowed : allowed;
  }
  sl::State state() { return sl::value("mean", mean); }
};

/// Brings each tensor's norm down to 1.
void clip_each(sl::Gradients<>& gradients) {
  std::vector<sl::TensorInfo const*> const tensors = gradients.tensors();
  std::vector<double> const norms = gradients.norms();  // It is empty if the step is skipped.
  for (std::size_t i = 0; i < norms.size(); ++i) {
    if (norms[i] > 1) gradients.scale(*tensors[i], 1 / norms[i]);
  }
}

struct Clamp {
  float limit;

  template <class Pack>
  SHARDLIB_INLINE Pack operator()(Pack const& gradient, Pack const& /*weight*/) const {
    return gradient.min(limit).max(-limit);
  }
};

int main() {
  sl::launch(3, [](sl::Group<>& world) {
    sl::Model model;
    auto const weight = model.add("weight", {10, 20}, sl::init::Zeros{});
    sl::FullySharded fsdp{world, model, sl::wrap::None{}};

    // The loss is half the squared distance from ones.
    float first = 0;
    auto const forward = [&](sl::Batch const& /*batch*/) {
      fsdp.forward({}, {}, [&](auto weights) { first = weights[weight].data()[0]; });
      return sl::MicroBatch{};
    };
    auto const backward = [&](sl::Batch const& /*batch*/) {
      fsdp.backward({}, {}, [&](auto weights, auto gradients) {
        for (int i = 0; i < 200; ++i) gradients[weight].data()[i] = weights[weight].data()[i] - 1;
      });
    };

    {
      sl::DenseOptimizer lion{fsdp, Lion{.beta2 = 0.98F}, {.lr = 0.01, .weight_decay = 0.1}};
      backward({});
      sl::step(lion, [](sl::Gradients<>& gradients) { gradients.transform(Clamp{0.5F}); });
      backward({});
      sl::step(lion, clip_each);
    }

    sl::Sampler sampler{900};
    sl::Trainer trainer{fsdp, Lion{}, sampler, {forward, backward}, {.lr = 0.02}};
    trainer.clip_with(SpikeClipper{});
    trainer.train();
    if (world.rank() == 0) std::printf("the weights went to %.1f\n", first);
  });
}
