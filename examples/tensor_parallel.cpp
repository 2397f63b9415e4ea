// A small language model learns to count, on 2 data ranks by 3 tensor ranks. Its perceptron and its
// vocabulary are split over the tensor axis, and its norm runs on a share of the tokens.

#include <shardlib/checkpoint/save.hpp>
#include <shardlib/comm/launch.hpp>
#include <shardlib/fsdp/fully_sharded.hpp>
#include <shardlib/optim/adamw.hpp>
#include <shardlib/parallel/activation_key.hpp>
#include <shardlib/parallel/cross_entropy.hpp>
#include <shardlib/parallel/lookup.hpp>
#include <shardlib/parallel/redistribute.hpp>

#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <vector>

#include "common/plain_matrix.hpp"

using plain::Matrix;
using plain::whole;
using sl::Index;
using sl::layout::partial;
using sl::layout::replicated;
using sl::layout::split;
using Floats = std::vector<float>;
using Ids = std::vector<int>;

// None of these divides by 3.
constexpr Index words = 23;
constexpr Index width = 16;
constexpr Index hidden = 40;
constexpr Index tokens = 10;

// The engine's own maths.

Matrix by_token(Floats const& values) {
  return {values.data(), tokens, std::ssize(values) / tokens};
}

/// The mean of a * b over the row that has element `at`.
float row_mean(Floats const& a, Floats const& b, Index at) {
  float sum = 0;
  for (Index i = at - at % width; i < at - at % width + width; ++i) sum += a[i] * b[i];
  return sum / width;
}

struct Network {
  Network() {
    model.place(table, sl::Split{"tensor", 0});        // by word
    model.place(gain, sl::PartialGradient{"tensor"});  // each rank norms other tokens
    model.place(up, sl::Split{"tensor", 0});           // by output
    model.place(down, sl::Split{"tensor", 1});         // by input
  }

  sl::Model<> model;  // every rank declares all of it
  sl::TensorId table = model.add("table", {words, width}, sl::init::Normal{0, 0.3});
  sl::TensorId gain = model.add("gain", {width}, sl::init::Ones{});
  sl::TensorId up = model.add("up", {hidden, width}, sl::init::Normal{0, 0.3});
  sl::TensorId down = model.add("down", {width, hidden}, sl::init::Normal{0, 0.3});
};

/// It keeps one micro-batch's activations, from its forward to its backward.
struct Engine {
  using Weights = sl::FullySharded<>::Weights;
  using Gradients = sl::FullySharded<>::Gradients;

  void forward(Weights weights, Ids const& ids, Ids const& targets, sl::RandomKey key) {
    Floats rows(shape.numel());
    lookup.forward(weights[net.table], ids, rows);
    redistribute(rows, x, {.shape = shape, .from = partial, .to = split(0)});

    Floats own(x.size());
    for (Index i = 0; i < std::ssize(x); ++i)
      own[i] = x[i] / std::sqrt(row_mean(x, x, i)) * weights[net.gain][i % width];
    redistribute(own, normed, {.shape = shape, .from = split(0), .to = replicated});

    h = by_token(normed) * whole(weights[net.up]).t();
    sl::ActivationKey const dropout{line, key, {tokens, hidden}, split(1)};
    for (Index i = 0; i < std::ssize(h); ++i)
      h[i] = h[i] > 0 && dropout.uniform(i) < keep ? h[i] / keep : 0;
    y = by_token(h) * whole(weights[net.down]).t();
    redistribute(y, y, {.shape = shape, .from = partial, .to = replicated});

    logits = by_token(y) * whole(weights[net.table]).t();
    cross_entropy.forward(logits, targets, {.mean = &loss});
  }

  void backward(Weights weights, Gradients gradients, Ids const& ids) {
    cross_entropy.backward(logits, logits);  // the logits become their gradient
    std::ranges::copy(by_token(logits).t() * by_token(y), gradients[net.table].begin());
    Floats dy = by_token(logits) * whole(weights[net.table]);
    redistribute(dy, dy, {shape, partial, replicated});

    std::ranges::copy(by_token(dy).t() * by_token(h), gradients[net.down].begin());
    Floats dh = by_token(dy) * whole(weights[net.down]);
    for (Index i = 0; i < std::ssize(h); ++i) dh[i] = h[i] > 0 ? dh[i] / keep : 0;
    std::ranges::copy(by_token(dh).t() * by_token(normed), gradients[net.up].begin());

    Floats own(x.size());
    Floats dx(x.size());
    redistribute(by_token(dh) * whole(weights[net.up]), own, {shape, partial, split(0)});
    for (Index i = 0; i < std::ssize(x); ++i) {
      own[i] /= std::sqrt(row_mean(x, x, i));
      gradients[net.gain][i % width] += own[i] * x[i];
      own[i] *= weights[net.gain][i % width];
    }
    for (Index i = 0; i < std::ssize(x); ++i)
      dx[i] = own[i] - x[i] * row_mean(own, x, i) / row_mean(x, x, i);

    Floats rows(shape.numel());
    redistribute(dx, rows, {shape, split(0), replicated});
    lookup.backward(ids, rows, gradients[net.table], {.accumulate = true});  // after the head's
  }

  static constexpr float keep = 0.9F;
  Network const& net;
  sl::Group<> line;  // the ranks along the tensor axis

  sl::Shape shape{tokens, width};
  sl::Redistributor<> redistribute{line};
  sl::SplitVocabulary vocabulary{.size = words, .max_tokens = tokens};
  sl::SplitLookup<> lookup{line, vocabulary, {.width = width}};
  sl::SplitCrossEntropy<> cross_entropy{line, vocabulary};

  Floats x = Floats(split(0).box(shape, line.rank(), line.size()).numel());
  Floats normed = Floats(shape.numel());
  Floats h{};
  Floats y{};
  Floats logits{};
  float loss = 0;
};

/// Returns the loss of each step, which has two micro-batches.
std::vector<double> train(sl::Group<>& world, int degree, std::filesystem::path const& folder) {
  Network const net;
  sl::Mesh const mesh{world, {{"data", world.size() / degree}, {"tensor", degree}}};
  sl::FullySharded fsdp{mesh, net.model, sl::wrap::None{}};
  sl::AdamW adamw{fsdp, {.lr = 0.02}};
  Engine engine{net, mesh.along("tensor")};

  std::vector<double> losses;
  sl::Group<> const& data = fsdp.data_group();
  for (int step = 0; step < 30; ++step) {
    for (int micro_batch = data.rank(); micro_batch < 2; micro_batch += data.size()) {
      Ids ids;
      Ids targets;
      for (Index i = 0; i < tokens; ++i) {
        ids.push_back(static_cast<int>((step * 7 + micro_batch * tokens + i) % words));
        targets.push_back(static_cast<int>((ids.back() + 1) % words));
      }
      auto const key = sl::RandomKey{0, "dropout"}.fork(step).fork(micro_batch);
      fsdp.forward(fsdp.root(), {},
                   [&](auto weights) { engine.forward(weights, ids, targets, key); });
      fsdp.begin_backward_pass({.weight = tokens, .loss = &engine.loss}, {});
      fsdp.backward(fsdp.root(), {},
                    [&](auto weights, auto grads) { engine.backward(weights, grads, ids); });
    }
    losses.push_back(sl::step(adamw, sl::Clip<sl::L2>{1.0}).read().loss);
  }
  sl::save(world, folder, sl::ShardedView{fsdp, adamw});  // it loads on any mesh
  return losses;
}

int main() {
  auto const folder =
      std::filesystem::temp_directory_path() / ("shardlib-" + std::to_string(::getpid()));
  std::vector<double> alone;
  sl::launch(1, [&](sl::Group<>& world) { alone = train(world, 1, folder); });
  sl::launch(6, [&](sl::Group<>& world) {
    std::vector<double> const losses = train(world, 3, folder);
    bool const agree = std::ranges::equal(
        losses, alone, [](double a, double b) { return std::abs(a - b) < 1e-4 * b; });
    if (world.rank() != 0) return;
    std::printf("the loss fell from %.2f to %.2f, %s\n", losses.front(), losses.back(),
                agree ? "as on one rank" : "but one rank's differs");
  });
  std::filesystem::remove_all(folder);
}
