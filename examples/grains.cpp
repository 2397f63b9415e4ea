// A perceptron that is cut into 5 grains ends with the same bits on one rank, on 3 tensor ranks,
// and on 2 data ranks by 2 tensor ranks. Between its branches a rank works on its own tokens.

#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/parallel/activation_key.hpp>
#include <shardlib/parallel/redistribute.hpp>

#include <cstdio>
#include <span>
#include <vector>

#include "common/plain_matrix.hpp"

using plain::Matrix;
using plain::whole;
using sl::Index;
using sl::layout::partial;
using sl::layout::replicated;
using sl::layout::split;
using Floats = std::vector<float>;

constexpr Index width = 8;
constexpr Index hidden = 33;
constexpr Index tokens = 12;

Matrix by_token(Floats const& values) {
  return {values.data(), tokens, std::ssize(values) / tokens};
}

struct Network {
  Network() {
    model.place(up, sl::Split{"tensor", 0});
    model.place(down, sl::Split{"tensor", 1});
    model.cut_into_grains("tensor", 5);
  }

  sl::Model<> model;
  sl::TensorId gain = model.add("gain", {width}, sl::init::Ones{});
  sl::TensorId up = model.add("up", {hidden, width}, sl::init::Normal{0, 0.3});
  sl::TensorId down = model.add("down", {width, hidden}, sl::init::Normal{0, 0.3});
};

/// It learns to give back its input.
struct Engine {
  using Weights = sl::FullySharded<>::Weights;
  using Gradients = sl::FullySharded<>::Gradients;

  [[nodiscard]] auto addend() const {
    return [this](int k) { return std::span{addends[k]}; };
  }

  void forward(Weights weights, sl::RandomKey key) {
    for (Index i = 0; i < shape.numel(); ++i) x[i] = key.fork(0).normal(i);
    Floats own(own_tokens.size() * width);
    for (Index i = 0; i < std::ssize(own); ++i)
      own[i] = x[own_tokens.begin * width + i] * weights[net.gain][i % width];
    redistribute(own, scaled, {shape, split(0), replicated});

    for (int k = 0; k < held.size(); ++k) {
      h[k] = by_token(scaled) * whole(weights.grain(net.up, k)).t();
      drop(h[k], sl::ActivationKey{key.fork(1), {tokens, hidden}, 1, held.run(hidden, k)});
      addends[k] = by_token(h[k]) * whole(weights.grain(net.down, k)).t();
    }
    redistribute(addend(), y, {shape, partial, replicated});

    loss = 0;
    for (Index i = 0; i < shape.numel(); ++i) loss += (y[i] - x[i]) * (y[i] - x[i]) / tokens;
  }

  void backward(Weights weights, Gradients gradients) {
    Floats dy(y.size());
    for (Index i = 0; i < shape.numel(); ++i) dy[i] = 2 * (y[i] - x[i]) / tokens;
    for (int k = 0; k < held.size(); ++k) {
      std::ranges::copy(by_token(dy).t() * by_token(h[k]), gradients.grain(net.down, k).begin());
      Floats dh = by_token(dy) * whole(weights.grain(net.down, k));
      for (Index i = 0; i < std::ssize(dh); ++i) dh[i] = h[k][i] > 0 ? dh[i] / keep : 0;
      std::ranges::copy(by_token(dh).t() * by_token(scaled), gradients.grain(net.up, k).begin());
      addends[k] = by_token(dh) * whole(weights.grain(net.up, k));
    }
    Floats own(own_tokens.size() * width);
    redistribute(addend(), own, {shape, partial, split(0)});

    for (int k = 0; k < held.size(); ++k) {
      sl::Range const run = held.run(tokens, k);
      addends[k].assign(width, 0);
      for (Index i = run.begin * width; i < run.end * width; ++i)
        addends[k][i % width] += own[i - own_tokens.begin * width] * x[i];
    }
    redistribute(addend(), gradients[net.gain], {{width}, partial, replicated});
  }

  static void drop(Floats& values, sl::ActivationKey const& key) {
    for (Index i = 0; float& value : values)
      value = key.uniform(i++) < keep && value > 0 ? value / keep : 0;
  }

  static constexpr float keep = 0.95F;
  Network const& net;
  sl::Group<> line;

  sl::Redistributor<> redistribute{line, net.model.grains()};
  sl::HeldGrains held = redistribute.grains();
  sl::Range own_tokens = held.share(tokens);

  sl::Shape shape{tokens, width};
  Floats x = Floats(shape.numel());
  Floats scaled = x;
  Floats y = x;
  std::vector<Floats> h = std::vector<Floats>(held.size());
  std::vector<Floats> addends = h;
  float loss = 0;
};

/// Returns the loss and the gradient's norm at each step, which has two micro-batches.
std::vector<double> train(sl::Group<>& world, int degree) {
  Network const net;
  sl::Mesh const mesh{world, {{"data", world.size() / degree}, {"tensor", degree}}};
  sl::FullySharded fsdp{mesh, net.model, sl::wrap::None{}};
  sl::AdamW adamw{fsdp, {.lr = 0.02}};
  Engine engine{net, mesh.along("tensor")};

  std::vector<double> log;
  sl::Group<> const& data = fsdp.data_group();
  for (int step = 0; step < 30; ++step) {
    for (int micro_batch = data.rank(); micro_batch < 2; micro_batch += data.size()) {
      auto const key = sl::RandomKey{}.fork(step).fork(micro_batch);
      fsdp.forward(fsdp.root(), {}, [&](auto weights) { engine.forward(weights, key); });
      fsdp.begin_backward_pass({.weight = tokens, .loss = &engine.loss}, {});
      fsdp.backward(fsdp.root(), {},
                    [&](auto weights, auto grads) { engine.backward(weights, grads); });
    }
    auto const report = sl::step(adamw, sl::Clip<sl::L2>{1.0}).read();
    log.insert(log.end(), {report.grad_norm, report.loss});
  }
  return log;
}

int main() {
  auto const log_on = [](int data_ranks, int tensor_ranks) {
    std::vector<double> log;
    sl::launch(data_ranks * tensor_ranks, [&](sl::Group<>& world) {
      std::vector<double> const own = train(world, tensor_ranks);
      if (world.rank() == 0) log = own;
    });
    return log;
  };
  std::vector<double> const alone = log_on(1, 1);
  bool const agree = log_on(1, 3) == alone && log_on(2, 2) == alone;
  std::printf("the loss fell from %.1f to %.1f, %s\n", alone[1], alone.back(),
              agree ? "with the same bits on each mesh" : "but the meshes differ");
}
