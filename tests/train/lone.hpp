#pragma once

#include <shardlib/train/trainer.hpp>

#include "support/ones.hpp"

namespace test {

/// One tensor of ones, whose gradient is always 1.
struct Lone {
  static sl::Model<> model(std::string const& name, Index size, std::string const& alias) {
    sl::Model made;
    sl::TensorId const id = made.add(name, {size}, sl::init::Ones{});
    if (!alias.empty()) made.tie(alias, id);
    return made;
  }

  explicit Lone(Group const& world, std::string const& name = "w", double lr = 0.1, Index size = 5,
                std::string const& alias = "")
      : fsdp{world, model(name, size, alias), sl::wrap::None{}},
        adamw{fsdp, {.lr = lr, .weight_decay = 0}} {}

  void backward() {
    fsdp.backward({}, {}, [](auto /*weights*/, auto gradients) {
      std::ranges::fill(gradients.flat(), 1.0F);
    });
  }

  float weight() {
    float seen = 0;
    fsdp.forward({}, {}, [&](auto weights) { seen = weights.flat()[0]; });
    return seen;
  }

  /// Returns what it added to the weights.
  double step() {
    float const before = weight();
    backward();
    sl::step(adamw, sl::NoClip{});
    return weight() - before;
  }

  sl::State state() { return {fsdp, adamw}; }

  sl::Passes passes() {
    auto const forward = [this](sl::Batch const& /*batch*/) -> sl::MicroBatch {
      loss = weight();
      return {1, &loss};
    };
    return {forward, [this](sl::Batch const& /*batch*/) { backward(); }};
  }

  sl::FullySharded<> fsdp;
  sl::AdamW<> adamw;
  float loss = 0;
};

inline auto about(double value) { return doctest::Approx(value).epsilon(1e-5); }

}  // namespace test
