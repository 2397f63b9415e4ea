// A mixture of five linear experts learns to take absolute values, on 2 data ranks by 2 expert
// ranks. A learnt router sends each token to its top two.

#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/parallel/experts.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

using sl::Index;
using Floats = std::vector<float>;

constexpr Index experts = 5;
constexpr Index width = 2;
constexpr Index tokens = 16;
constexpr int micro_batches = 4;

struct Network {
  Network() { model.place(matrices, sl::Split{"expert", 0}); }

  sl::Model<> model;
  sl::TensorId router = model.add("router", {experts, width}, sl::init::Normal{0, 0.5});
  sl::TensorId matrices = model.add("matrices", {experts, width, width}, sl::init::Normal{0, 0.3});
};

// The engine's own maths, on one row at a time.

/// y = x Wᵀ
void multiply(sl::TensorView<float const> w, float const* x, float* y) {
  for (Index out = 0; out < w.shape()[0]; ++out)
    y[out] = std::inner_product(x, x + width, &w[out * width], 0.0F);
}

/// dw += dy xᵀ, for one row of dw.
void add_scaled(float* dw, float dy, float const* x) {
  for (Index i = 0; i < width; ++i) dw[i] += dy * x[i];
}

struct Engine {
  using Weights = sl::FullySharded<>::Weights;
  using Gradients = sl::FullySharded<>::Gradients;

  /// Each token's two best experts, and a softmax over their scores.
  void choose(Weights weights) {
    for (Index token = 0; token < tokens; ++token) {
      std::array<float, experts> scores{};
      multiply(weights[net.router], &x[token * width], scores.data());
      std::array best{0, 1, 2, 3, 4};
      std::ranges::sort(best, [&](int a, int b) { return scores[a] > scores[b]; });
      std::copy_n(best.begin(), 2, &ids[2 * token]);
      shares[2 * token] = 1 / (1 + std::exp(scores[best[1]] - scores[best[0]]));
      shares[2 * token + 1] = 1 - shares[2 * token];
    }
  }

  void forward(Weights weights) {
    choose(weights);
    dispatcher.route(routing, ids);
    dispatcher.dispatch(routing, x, rows);
    for (Index own = 0; own < dispatcher.experts().size(); ++own) {
      for (Index row = routing.rows(own).begin; row < routing.rows(own).end; ++row)
        multiply(weights.expert(net.matrices, own), at(rows, row), at(results, row));
    }
    dispatcher.combine_and_keep(routing, results, shares, y, kept);

    loss = 0;  // a sum over the tokens, and not their mean
    for (Index i = 0; i < tokens * width; ++i) {
      dy[i] = y[i] - std::abs(x[i]);
      loss += dy[i] * dy[i] / 2;
    }
  }

  /// Nothing comes before this layer, so it needs no `dispatch_backward`.
  void backward(Gradients gradients) {
    dispatcher.combine_backward(routing, dy, shares, kept, results, share_gradients);
    for (Index own = 0; own < dispatcher.experts().size(); ++own) {
      float* const matrix = gradients.expert(net.matrices, own).data();
      for (Index row = routing.rows(own).begin; row < routing.rows(own).end; ++row) {
        for (Index out = 0; out < width; ++out)
          add_scaled(matrix + out * width, at(results, row)[out], at(rows, row));
      }
    }
    for (Index i = 0; i < 2 * tokens; ++i) {
      Index const other = i ^ 1;
      float const score = shares[i] * shares[other] * (share_gradients[i] - share_gradients[other]);
      add_scaled(&gradients[net.router][ids[i] * width], score, &x[i / 2 * width]);
    }
  }

  static float* at(sl::Buffer<float> const& array, Index row) { return array.data() + row * width; }

  Network const& net;
  sl::Group<> line;  // the ranks along the expert axis

  sl::DispatchOptions sizes{.experts = experts,
                            .top_k = 2,
                            .width = width,
                            .max_tokens = tokens,
                            .capacity = line.size() * tokens * 2};
  sl::ExpertDispatcher<> dispatcher{line, sizes};
  sl::ExpertRouting<> routing = dispatcher.make_routing();
  sl::Buffer<float> rows = line.allocate<float>(sizes.capacity * width);
  sl::Buffer<float> results = line.allocate<float>(sizes.capacity * width);

  Floats x = Floats(tokens * width);
  Floats y = x;
  Floats dy = x;
  Floats kept = Floats(2 * tokens * width);
  std::vector<int> ids = std::vector<int>(2 * tokens);
  Floats shares = Floats(2 * tokens);
  Floats share_gradients = shares;
  float loss = 0;
};

/// Returns the loss of each step.
std::vector<double> train(sl::Group<>& world, int degree) {
  Network const net;
  sl::Mesh const mesh{world, {{"data", world.size() / degree}, {"expert", degree}}};
  sl::FullySharded fsdp{mesh, net.model, sl::wrap::None{}, {.gives_sums = true}};
  sl::AdamW adamw{fsdp, {.lr = 0.05}};
  Engine engine{net, mesh.along("expert")};

  std::vector<double> losses;
  sl::Group<> const& data = fsdp.data_group();
  for (int step = 0; step < 60; ++step) {
    for (int micro_batch = data.rank(); micro_batch < micro_batches; micro_batch += data.size()) {
      auto const key = sl::RandomKey{0, "inputs"}.fork(step).fork(micro_batch);
      for (Index i = 0; i < tokens * width; ++i) engine.x[i] = 4 * key.uniform(i) - 2;
      fsdp.forward(fsdp.root(), {}, [&](auto weights) { engine.forward(weights); });
      fsdp.begin_backward_pass({.weight = tokens, .loss = &engine.loss}, {});
      fsdp.backward(fsdp.root(), {}, [&](auto /*weights*/, auto grads) { engine.backward(grads); });
    }
    losses.push_back(sl::step(adamw, sl::Clip<sl::L2>{1.0}).read().loss);
  }
  return losses;
}

int main() {
  std::vector<double> alone;
  sl::launch(1, [&](sl::Group<>& world) { alone = train(world, 1); });
  sl::launch(4, [&](sl::Group<>& world) {
    std::vector<double> const losses = train(world, 2);
    bool const agree = std::ranges::equal(
        losses, alone, [](double a, double b) { return std::abs(a - b) < 1e-4 * b; });
    if (world.rank() != 0) return;
    std::printf("the loss fell from %.2f to %.2f, %s\n", losses.front(), losses.back(),
                agree ? "as on one rank" : "but one rank's differs");
  });
}
